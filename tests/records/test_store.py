import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import torch.nn.functional as F

import perfnb
from perfnb import PerfnbError, Tuning
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from tests.records.disks import full_disk
from tests.support import jobs


def quick(**options):
    return jobs.train(jobs.classifier(), jobs.loader(), **options)


def edit_header(folder, **changes):
    header = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**header, **changes}))


def assert_same_run(a, b):
    for table in ("steps", "metrics", "epochs", "best", "gauges"):
        pd.testing.assert_frame_equal(getattr(a, table), getattr(b, table), check_exact=True)
    for field in "id name kind status started config environment notes wall".split():
        assert getattr(a, field) == getattr(b, field)
    assert a.breakdown.equals(b.breakdown) and a.throughput == pytest.approx(b.throughput)


def test_a_stored_run_is_the_run_and_any_arrow_reader_opens_it(home, monkeypatch):
    monkeypatch.setattr(StoreWriter, "interval", 0)
    run = quick(val=jobs.loader(), epochs=3)
    assert_same_run(perfnb.load(run.id), run)
    steps = pa.ipc.open_stream((home / run.id / "steps.arrows").read_bytes()).read_pandas()
    assert steps.equals(run.steps)
    row = perfnb.runs().iloc[0]
    assert (row.id, row.steps, row.wall, row.throughput) == (run.id, 12, run.wall, run.throughput)
    assert row.best_val_accuracy == run.best.value["val/accuracy"]


def test_a_run_of_format_1_opens_whole(home):
    shutil.copytree(Path(__file__).parent / "format-1", home)
    run = perfnb.load("format 1")
    assert (run.status, len(run.steps), run.steps.samples.sum()) == ("finished", 24, 2876)
    assert run.breakdown.sum() == pytest.approx(run.wall) and run.wall > run.steps.wall.sum() > 0
    assert list(jobs.series(run, "train/loss").index) == [0, 10, 11, 20, 23]
    assert run.best.value["val/accuracy"] == perfnb.runs().best_val_accuracy.iloc[-1] > 0.5
    assert run.config["model"] == "mlp" and run.gauges.cache_hits.iloc[-1] > 0


def test_a_run_of_format_1_with_all_its_optional_parts_opens_whole(home):
    shutil.copytree(Path(__file__).parent / "format-1", home)
    run = perfnb.load("two ranks")
    assert (run.status, len(run.steps), run.steps.samples.sum()) == ("finished", 12, 78)
    assert run.ranks.samples.sum() == 78
    assert run.ranks.waiting.tolist() == pytest.approx([0.272134, 0.069275], abs=1e-6)
    assert [(f.kind, f.where, f.cause) for f in run.findings] == [
        ("straggler", "rank 1", "forward")
    ]
    assert run.stages.index.tolist() == ["read", "decode", "crop"] and run.stages.busy.all()
    assert (len(run.modules), len(run._record.ranks[1].spans)) == (7, 275)
    assert not run.functions.empty


def test_a_benchmark_a_sweep_and_a_tuning_of_format_1_open_whole(home):
    shutil.copytree(Path(__file__).parent / "format-1-trials", home)
    timed = perfnb.compare("callables", display=False).table.loc["sum"]
    assert (timed.speedup, timed.runs, timed.verdict) == (pytest.approx(1.940812), 3, "faster")
    swept = perfnb.compare("batch_size=16", "batch_size=64", display=False).table.iloc[1]
    assert (swept.speedup, swept.high) == pytest.approx((6.894478, 1728.0815))  # paired by round
    tuning = Tuning(perfnb.load("tuned")._record)
    assert (tuning.speedup, tuning.options["threads"]) == (pytest.approx(2.357744), 1)
    assert (len(tuning.table), tuning.table.query("kept").index.tolist()) == (10, ["threads=1"])


def test_a_run_of_format_1_gets_its_kind_from_its_config(home):
    here = Path(__file__).parent
    for runs in (here / "format-1", here / "format-1-trials", here.parent / "analysis/recorded"):
        shutil.copytree(runs, home, dirs_exist_ok=True)
    refs = "format 1", "batch_size=16", "garbage", "callables", "tuned"
    assert [perfnb.load(r).kind for r in refs] == ["train", "train", "profile", "bench", "tune"]


def test_references(home):
    old, new, other = quick(name="a b"), quick(name="a b"), quick(name="../x")
    found = [perfnb.load(ref).id for ref in (old.id, old.id[:6], old, "a b", "../x", "last")]
    assert found == [old.id, old.id, old.id, new.id, other.id, other.id]
    assert sorted(path.name for path in home.iterdir()) == sorted([old.id, new.id, other.id])
    shutil.copytree(home / old.id, home / f"{old.id} copy")
    for ref, message in (
        (old.id[:6], "more of the id"),
        ("a c", "Did you mean 'a b'"),
        ("..", "No run"),
    ):
        with pytest.raises(PerfnbError, match=message):
            perfnb.delete(ref)
    assert perfnb.delete("a b") == new.id
    assert len(perfnb.runs()) == 3


def test_no_runs(home):
    assert perfnb.runs().empty and "throughput" in perfnb.runs() and not home.exists()
    with pytest.raises(PerfnbError, match="no runs"):
        perfnb.show()


ENDLESS = """
import time, torch, perfnb
def step(model, batch):
    time.sleep(0.01)
    print(time.time(), flush=True)
    return model(batch).sum()
perfnb.train(torch.nn.Linear(1, 1), [torch.ones(1, 1)] * 50, step=step, steps=10**6, display=False)
"""


def test_a_killed_run_opens_as_crashed_and_misses_under_two_seconds(home):
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE) as process:
        try:
            times = [float(process.stdout.readline()) for _ in range(300)]
            assert perfnb.load("last").status == "running"
            with pytest.raises(PerfnbError, match="still running"):
                perfnb.delete("last")
        finally:
            process.kill()
        times += map(float, process.stdout)
    with (next(home.iterdir()) / "steps.arrows").open("ab") as file:
        file.write(b"\xff\xff\xff\xff\x40 torn")
    run = perfnb.load("last")
    assert run.status == perfnb.runs().status[0] == "crashed"
    assert times[-1] - times[len(run.steps) - 1] < 2
    assert run.wall >= run.steps.wall.sum() and len(run.metrics)


@pytest.mark.parametrize(("age", "status"), [(5, "running"), (3600, "crashed")])
def test_a_run_on_another_host_is_judged_by_its_last_write(home, age, status):
    owner = {"host": "elsewhere", "pid": 1, "created": 0}
    edit_header(home / quick().id, status="running", owner=owner, written=time.time() - age)
    assert perfnb.load("last").status == status


def test_a_store_that_cannot_be_written_costs_one_warning(home, monkeypatch):
    monkeypatch.setattr(StoreWriter, "interval", 0)
    home.write_text("a file, where root too cannot make a folder")
    with pytest.warns(UserWarning, match="Training goes on") as caught:
        run = quick(epochs=2)
    assert len(caught) == 1 and (run.status, len(run.steps)) == ("finished", 8)
    assert "whole in memory" in run.notes["store"]


@pytest.mark.parametrize("recovers", [True, False])
def test_a_disk_that_fills_in_mid_run(monkeypatch, recovers):
    monkeypatch.setattr(StoreWriter, "interval", 0)
    calls, real_open = [], Path.open

    def loss(scores, y):
        calls.append(None)
        return F.cross_entropy(scores, y)

    def open_on_a_full_disk(path, mode="r", *args, **options):
        if mode == "r+b" and len(calls) > 3 and not (recovers and len(calls) > 6):
            with real_open(path, "ab") as file:
                file.write(b"half a message")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    with pytest.warns(UserWarning, match="No space left") as caught:
        run = quick(loss=loss, epochs=3)
    assert len(caught) == 1 and len(run.steps) == 12
    if recovers:
        assert_same_run(perfnb.load(run.id), run)
    else:
        assert perfnb.load(run.id).steps.equals(run.steps[:3])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "run.json").write_text('{"format": 1, "na'), "damaged"),
        (lambda folder: (folder / "run.json").write_text("[]"), "damaged"),
        (lambda folder: (folder / "run.json").unlink(), "damaged"),
        (lambda folder: edit_header(folder, config=3), "damaged"),
        (lambda folder: edit_header(folder, format=99), "upgrade perfnb"),
    ],
)
def test_one_bad_folder_is_named_and_the_others_list(home, damage, message):
    good, bad = quick(), quick()
    damage(home / bad.id)
    (home / ".ipynb_checkpoints").mkdir()
    with pytest.warns(UserWarning, match=f"{bad.id}.*{message}") as caught:
        assert perfnb.runs().id.tolist() == [good.id]
    assert len(caught) == 1
    with pytest.raises(PerfnbError, match=f"{bad.id}.*{message}"):
        perfnb.load(bad.id)
    assert perfnb.delete(bad.id) == bad.id


def test_a_finished_run_with_rows_missing_does_not_pass_as_whole(home):
    steps = home / quick().id / "steps.arrows"
    steps.write_bytes(steps.read_bytes()[:-20])
    with pytest.raises(PerfnbError, match=r"steps\.arrows holds"):
        perfnb.load("last")


def test_a_row_number_is_neither_shown_nor_taken_for_an_id(home):
    (home / quick().id).rename(home / "3abcdef1")
    quick()
    for ref in ("3", "3ab"):
        with pytest.raises(PerfnbError, match="at least 4 characters"):
            perfnb.delete(ref)
    table = perfnb.runs()
    assert table["id"][1] == table.iloc[1].id == "3abcdef1"
    for shown in (table[["id", "name"]], table.sort_values("wall").head()):
        assert all(line[0] == " " for line in repr(shown).splitlines()[1:3])
        assert "<th>1</th>" not in shown._repr_html_() and "3abcdef1" in shown._repr_html_()
    assert repr(table.set_index("id")[["name"]]).splitlines()[-1].startswith("3abcdef1")
    assert perfnb.delete("3abc") == "3abcdef1"


def test_delete_says_what_went_and_what_remains(home, capsys):
    old, new = quick(name="a"), quick(name="a")
    perfnb.delete("a")
    said = capsys.readouterr().out
    assert f"Deleted run {new.id} ('a'" in said
    assert f"1 run of that name remains; the newest is {old.id}" in said
    perfnb.delete("a")
    assert "No run of that name remains" in capsys.readouterr().out and not any(home.iterdir())


def test_delete_removes_only_perfnbs_own_files(home, tmp_path, capsys):
    shutil.copytree(Path(__file__).parent / "format-1", home)
    shutil.move(home / "984e947b", tmp_path / "shared")
    (home / "linked").symlink_to(tmp_path / "shared")
    mine = ["a988f24a/model.pt", "a988f24a/.gitignore", "a988f24a/ranks/1/x", "sacred/run.json"]
    for name in mine:
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text('{"format": 1}')
    with pytest.raises(PerfnbError, match="No run matches"):
        perfnb.delete("sacred")
    perfnb.delete("two ranks")
    assert "files that perfnb did not write" in capsys.readouterr().out
    perfnb.delete("linked")
    assert {path for path in home.rglob("*") if not path.is_dir()} == {home / n for n in mine}
    assert (tmp_path / "shared" / "run.json").exists() and perfnb.runs().empty


@pytest.mark.parametrize("place", [None, ".", "results", ".perfnb"])
def test_git_sees_the_users_files_and_no_run(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERFNB_HOME", place or "")
    subprocess.run(["git", "init", "-q"], check=True)
    mine = Path(place or ".", "notes.txt")
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    quick()
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    assert subprocess.check_output(listing, text=True).split() == [str(mine)]


@pytest.mark.parametrize("status", ["finished", "interrupted", "failed"])
def test_a_run_that_ends_on_a_full_disk_has_its_true_status(status, home):
    record, writer = Record("r"), StoreWriter(home)
    writer.update(record)
    record.add_step(1, 8, 0.1, 0.2, 0.3, 0.1, 0.1)
    record.status = status
    with pytest.warns(UserWarning, match="Cannot store"), full_disk():
        writer.close(record)
    run = perfnb.load("r")
    assert run.status == perfnb.runs().status[0] == status and "first part" in run.notes["store"]
    assert perfnb.delete("r") == record.id and not any(home.iterdir())


def test_a_run_that_could_never_be_stored_leaves_nothing(home):
    with pytest.warns(UserWarning, match="Cannot store"), full_disk():
        StoreWriter(home).close(Record("r", status="finished"))
    assert not any(home.iterdir())


def test_a_run_that_is_starting_is_never_called_damaged(home, monkeypatch):
    seen, real_replace = [], os.replace

    def replace_while_another_lists(*paths):
        headers, problems = store.scan()
        seen.append(([header["status"] for header in headers], problems))
        real_replace(*paths)

    monkeypatch.setattr(os, "replace", replace_while_another_lists)
    StoreWriter(home).update(Record("r"))
    assert seen == [([], {}), (["running"], {})]
