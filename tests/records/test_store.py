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
from perfnb.records.writer import StoreWriter
from tests.support import jobs


def quick(**options):
    return jobs.train(jobs.classifier(), jobs.loader(), **options)


def edit_header(folder, **changes):
    header = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**header, **changes}))


def assert_same_run(a, b):
    for table in ("steps", "metrics", "epochs", "best", "gauges"):
        pd.testing.assert_frame_equal(getattr(a, table), getattr(b, table), check_exact=True)
    for field in ("id", "name", "status", "started", "config", "environment", "notes", "wall"):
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
