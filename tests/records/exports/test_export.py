"""`perfnb.export`: every kind of run, the tables, the page, and where files go."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import perfnb
from perfnb import PerfnbError, Run
from perfnb.__main__ import main
from perfnb.analysis.compare.tune_result import Attempt, Outcome
from perfnb.records import store, user_files
from perfnb.records.diagnosis import Finding
from perfnb.records.exports import KINDS
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from tests.records.disks import full_disk
from tests.support import jobs


def stored(name="r", steps=3, **fields):
    record = Record(name, **{"status": "finished", **fields})
    for step in range(steps):
        record.add_step(1, 8, 0.1, 0.2, 0.3, 0.1, 0.1)
        record.add_metric("train/loss", -1 / 3, step, 1, False)
        record.seconds["forward"] += 0.8
    StoreWriter(store.home()).close(record)
    return record


def test_tables_read_back_as_the_runs_own(tmp_path):
    run = jobs.train(jobs.classifier(), jobs.loader(), val=jobs.loader(), epochs=2, kernels=False)
    for kind, read in (("csv", pd.read_csv), ("parquet", pd.read_parquet)):
        folder = perfnb.export("last", tmp_path, to=kind)
        for name in ("steps", "metrics", "epochs", "best", "modules", "gauges"):
            table = getattr(run, name)
            expected = table.reset_index(drop=table.index.name is None)
            pd.testing.assert_frame_equal(
                read(folder / f"{name}.{kind}"), expected, check_dtype=False
            )
        assert read(folder / f"breakdown.{kind}").seconds.sum() == pytest.approx(run.wall)
        assert read(folder / f"run.{kind}")["config.epochs"].tolist() == [2]


def test_a_file_gets_the_table_it_is_named_after_or_else_the_steps(tmp_path):
    stored()
    assert "value" in pd.read_csv(perfnb.export("last", tmp_path / "metrics.csv"))
    assert "forward" in pd.read_parquet(perfnb.export("last", tmp_path / "new" / "run.parquet"))
    with pytest.raises(PerfnbError, match="has no ops"):
        perfnb.export("last", tmp_path / "ops.csv")


def test_without_a_path_the_working_folder_is_used(tmp_path, monkeypatch):
    record = stored()
    monkeypatch.chdir(tmp_path)
    assert main(["export", "last", "--to", "trace"]) == 0
    assert json.loads((tmp_path / f"r-{record.id}.json").read_bytes())["traceEvents"]


def test_each_rank_has_its_rows(tmp_path):
    record = stored()
    record.ranks = [stored(steps=2, waits={"forward": 0.5}), stored(steps=3)]
    folder = perfnb.export(Run(record), tmp_path / "out", to="csv")
    assert pd.read_csv(folder / "rank_steps.csv")["rank"].tolist() == [0, 0, 1, 1, 1]
    assert pd.read_csv(folder / "ranks.csv").waiting.sum() == 0.5


@pytest.mark.parametrize(
    "name", ["=1+1", " @x", "-1", "<b>x</b>", "../x", "</title>", "猫" * 200], ids=range(7)
)
def test_a_name_stays_text(name, tmp_path):
    record = stored(name, error="a\r=b \udc80")
    for metric in (name, "epoch"):
        record.add_metric(metric, 1, 2, 1, True)
    record.findings = [Finding("input", name, 0.5, name, name)]
    out = tmp_path / "a" / "out"
    written = {kind: perfnb.export(Run(record), f"{out}/", to=kind) for kind in KINDS}
    assert {path.parent for path in written.values()} == {out} == set(out.parent.iterdir())
    cells = set()
    for table in written["csv"].glob("*.csv"):
        with table.open(newline="", encoding="utf-8") as file:
            cells.update(cell for row in csv.reader(file) for cell in row)
    assert {cell for cell in cells if re.match(r"\s*[-=+@]", cell)} == {str(-1 / 3)}
    assert {name, f"'{name}"} & cells
    assert pd.read_parquet(written["parquet"] / "run.parquet").name[0] == name
    assert json.loads(written["trace"].read_bytes())["otherData"]["name"] == name
    page = written["html"].read_text(encoding="utf-8")
    assert "<b>x</b>" not in page and page.count("</title>") == 1
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)


@pytest.mark.parametrize("name", ["x.html", "x.json", "x.csv", "x.parquet"])
def test_an_export_is_replaced_but_no_other_file(name, tmp_path):
    path, exports = tmp_path / name, set()
    for steps in (2, 3):
        exports.add(perfnb.export(stored(steps=steps).id, path).read_bytes())
    assert len(exports) == 2
    path.write_text("my thesis")
    for target, kind in ((path, None), (path / "logs", "tensorboard")):
        with pytest.raises(PerfnbError, match="choose another path"):
            perfnb.export("last", target, to=kind)
    assert path.read_text() == "my thesis"


def test_a_users_file_in_a_runs_folder_is_left_alone(tmp_path):
    folder = perfnb.export(stored().id, tmp_path, to="csv")
    assert perfnb.export("last", tmp_path, to="csv") == folder
    (folder / "steps.csv").write_text("my thesis")
    with pytest.raises(PerfnbError, match="choose another path"):
        perfnb.export("last", tmp_path, to="csv")
    assert (folder / "steps.csv").read_text() == "my thesis"


def test_a_failed_write_leaves_the_earlier_export(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    path = perfnb.export(stored().id, tmp_path / "out" / "x.html")
    before, later = path.read_bytes(), stored()
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(PerfnbError, match="Permission denied"):
        perfnb.export(later.id, path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize(
    ("path", "to", "message"),
    [
        ("logs", None, "which format"),
        ("logs", "excel", "use one of"),
        ("x.csv", "html", "named as csv"),
        (None, "csv", "give a path"),
    ],
)
def test_mistakes(path, to, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PerfnbError, match=message):
        perfnb.export(stored().id, path, to=to)


def of_kind(kind, home):
    if kind in ("format 1", "two ranks"):
        shutil.copytree(Path(__file__).parents[1] / "format-1", home)
        perfnb.delete("two ranks" if kind == "format 1" else "format 1")
    elif kind == "bench":
        perfnb.bench({"a": list, "b": dict}, repeats=2, display=False)
    elif kind == "tune":
        outcome = Outcome({}, attempts={"threads=1": Attempt({"threads": 1}, "slower", "")})
        stored(
            steps=0, kind="tune", config={"tuning": outcome.encode(), "budget": 1, "device": "cpu"}
        )
    else:
        stored(steps=3 * (kind == "crashed"), status="crashed")


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        ("format 1", "steps"),
        ("two ranks", "steps"),
        ("crashed", "steps"),
        ("no steps", "run"),
        ("bench", "rounds"),
        ("tune", "changes"),
    ],
)
def test_every_kind_of_run_is_exported_or_refused_in_a_line(kind, table, home, tmp_path, capsys):
    of_kind(kind, home)
    capsys.readouterr()
    for to in KINDS:
        is_refused = to in ("tensorboard", "trace") and table != "steps"
        assert main(["export", "last", "--to", to, f"{tmp_path}/{to}/"]) == 2 * is_refused
        out, err = capsys.readouterr()
        assert (tmp_path / to).exists() != is_refused
        assert "export it as html" in err if is_refused else out.startswith(f"Wrote {tmp_path}")
    assert len(pd.read_csv(next(tmp_path.glob(f"csv/*/{table}.csv")))) > 0


def test_the_magic_takes_a_result_in_braces(shell, tmp_path):
    shell.user_ns.update(run=Run(stored()), out=tmp_path / "my report.html")
    assert shell.run_cell("%perfnb export {run} {out}").result == tmp_path / "my report.html"


def test_exports_load_no_torch(tmp_path):
    stored()
    code = f"import sys, perfnb\nfor to in {KINDS}: perfnb.export('last', 'out/', to=to)\n"
    command = [sys.executable, "-c", code + "print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True, cwd=tmp_path).split())
    assert "tensorboard" in loaded and not {"torch", "numba", "IPython"} & loaded


@pytest.mark.parametrize("name", ["x.html", "x.json", "x.csv", "x.parquet"])
def test_an_export_that_was_changed_since_is_kept(name, tmp_path):
    path = perfnb.export(stored().id, tmp_path / name)
    changed = path.read_bytes().replace(b"forward", b"Forward", 1)
    path.write_bytes(changed)
    with pytest.raises(PerfnbError, match="changed since"):
        perfnb.export("last", path)
    assert path.read_bytes() == changed


@pytest.mark.parametrize("name", ["x.html", "x.json", "x.parquet"])
def test_an_export_with_a_checksum_is_known_on_another_machine(name, tmp_path, monkeypatch):
    before = perfnb.export(stored().id, tmp_path / name).read_bytes()
    monkeypatch.setenv("PERFNB_CACHE", str(tmp_path / "other cache"))
    assert perfnb.export(stored(steps=5).id, tmp_path / name).read_bytes() != before


def test_a_page_from_before_checksums_is_replaced_and_a_copy_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFNB_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "x.html"
    old = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="generator" content="perfnb"><body>old</body></html>'
    )
    path.write_text(old + "my notes")
    with pytest.raises(PerfnbError, match="changed since"):
        perfnb.export(stored().id, path)
    path.write_text(old)
    assert perfnb.export("last", path).read_text() != old
    assert [copy.read_text() for copy in tmp_path.glob("cache/exports/*")] == [old]


def test_links_folders_and_permissions_are_respected(tmp_path):
    page, link = user_files.write_page(tmp_path / "page.html", "one"), tmp_path / "link.html"
    link.symlink_to(page)
    page.chmod(0o600)
    user_files.write_page(link, "two")
    assert link.is_symlink() and page.read_text().startswith("two")
    assert page.stat().st_mode & 0o777 == 0o600
    page.chmod(0o400)
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for path in (link, tmp_path, tmp_path / "loop", page / "x.html"):
        with pytest.raises(PerfnbError, match="choose another path"):
            user_files.write_page(path, "three")
    assert page.read_text().startswith("two") and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_leaves_the_earlier_export(kind, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    perfnb.export(stored().id, f"{tmp_path}/out/", to=kind)
    before = files()
    with pytest.raises(PerfnbError, match="Cannot write"), full_disk():
        perfnb.export("last", f"{tmp_path}/out/", to=kind)
    assert files() == before


def test_a_users_file_in_place_of_an_event_file_is_kept(tmp_path):
    (log,) = perfnb.export(stored().id, tmp_path / "logs", to="tensorboard").iterdir()
    log.write_text("mine")
    with pytest.raises(PerfnbError, match="choose another path"):
        perfnb.export("last", tmp_path / "logs", to="tensorboard")
    assert log.read_text() == "mine"
