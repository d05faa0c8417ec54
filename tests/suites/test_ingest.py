import contextlib
import math

import psutil
import pytest
import torch

import perfnb
from perfnb.analysis.compare import bench_times
from perfnb.commands.parsing import parse
from perfnb.distributed.ray import data
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.suites.ingest import contenders, plan, samples, suite
from perfnb.views.bench import results
from tests.support.pictures import RAW, epoch, noise, numbered, numbers, write, write_files

CPU = torch.device("cpu")


def test_a_run_on_the_users_folder_times_each_loader_and_leaves_nothing(tmp_path, monkeypatch):
    photos = write(tmp_path / "<b>photos", "folders", [(numbered(n), n % 2) for n in range(6)])
    joined = []

    def on_cluster(address, loader):
        joined.append((address, loader.max_bytes))
        return contextlib.nullcontext(loader)

    monkeypatch.setattr(data, "on_cluster", on_cluster)
    monkeypatch.setattr(suite, "file_sizes", lambda count: [])
    monkeypatch.setattr(suite.Suite, "_best_workers", lambda *_: 1)
    before = set(psutil.Process().children(recursive=True))
    result = perfnb.bench(
        "ingest", photos, epoch_size=4, max_bytes=10**6, ray="there", display=False
    )
    assert set(psutil.Process().children(recursive=True)) <= before
    assert joined == [("there", 10**6)]
    assert result.table.runs.to_dict() == dict.fromkeys((suite.STOCK, suite.OURS, suite.RAY), 5)
    record = perfnb.load(result.id)._record
    stock, ours, ray = bench_times.read_cases(record)["4 images, where they are"]
    for timed in (stock, ours):
        assert timed.ingest["images_per_second"] == 4 / timed.median
        assert 0 < timed.ingest["first_batch"] <= timed.warm_up
        assert timed.ingest["peak_bytes"] > 0
    assert math.isnan(ray.ingest["peak_bytes"])
    assert result.cases.images_per_second.tolist() == [4 / t.median for t in (stock, ours, ray)]
    page = results.html(record)
    assert all(text in page for text in ("images/s", "Pillow, 1 worker", "&lt;b&gt;photos"))


@pytest.mark.parametrize(("per_file", "files"), [(1, 7), (3, 3), (7, 1)])
def test_each_file_size_holds_the_same_images(tmp_path, per_file, files):
    own = write(tmp_path / "own", "parquet", [(numbered(n), n % 2) for n in range(4)])
    (folder := tmp_path / "case").mkdir()
    samples.write(
        samples.samples_of(perfnb.images(own, batch_size=3, train=False), 7), per_file, folder
    )
    assert len(list(folder.rglob("*.*"))) == files
    inputs, labels = epoch(perfnb.images(folder, batch_size=3, image_size=2, **RAW))
    assert sorted(numbers(inputs)) == [0, 0, 1, 1, 2, 2, 3]
    assert labels.tolist() == [n % 2 for n in numbers(inputs)]


def test_both_sides_load_the_same_crops_epoch_after_epoch(tmp_path):
    samples.write([(noise(n), n) for n in range(3)], 2, tmp_path)
    setups = (contenders.Setup(str(tmp_path), 3, None, workers) for workers in (None, 1))
    ours, stock = (setup.batches(setup.images()) for setup in setups)
    for _ in range(2):
        assert (epoch(ours)[0] - epoch(stock)[0]).abs().max() < 0.02


def test_only_the_dropped_epoch_is_cut_short(tmp_path, monkeypatch):
    samples.write([(numbered(n), 0) for n in range(5)], 1, tmp_path)
    sizes = []
    monkeypatch.setattr(contenders, "FIRST_EPOCH", 2)
    monkeypatch.setattr(contenders, "consumer", lambda *_: lambda x, y: sizes.append(len(y)))
    for workers in (None, 1):
        contender = contenders.Contender(contenders.Setup(str(tmp_path), 4, None, workers))
        for _ in range(3):
            contender.epoch()
    assert sizes == [2, 4, 4] * 2


def test_a_bad_file_is_named_where_the_user_has_it(tmp_path, monkeypatch):
    def time_here(_, case, setup, stack):
        contenders.Contender(setup).epoch()

    monkeypatch.setattr(suite.Suite, "_time", time_here)
    root = write(tmp_path / "mine", "folders", [(numbered(0), 0), (b"junk", 1)])
    with pytest.raises(perfnb.PerfnbError, match=r"mine/1/0001\.png .*; replace or remove it\.$"):
        perfnb.bench("ingest", path=root, epoch_size=2, display=False)


def test_the_default_sweep_and_its_limits(monkeypatch):
    sizes = plan.plan(None, None, "nothing", None, None, CPU).epoch_sizes
    assert {n: plan.file_sizes(n) for n in sizes} == {512: [1, 32, 512], 8192: [1, 32, 512, 8192]}
    assert plan.plan(None, None, "resnet50", None, None, CPU).epoch_sizes == [64]
    monkeypatch.setattr(plan, "_DEFAULT_BYTES", 1)
    assert plan.plan(None, None, "nothing", None, None, CPU).epoch_sizes == [64]
    for suite_name, options, message in (
        ("ingest", {"epoch_size": 10**12}, "TMPDIR"),
        ("ingest", {"epoch_size": []}, "epoch_size is"),
        ("ingest", {"consumer": "resnet"}, "resnet50"),
        ("ingest", {"path": "absent"}, "no file or folder"),
        ("memory", {"max_bytes": 1}, "ingest suite"),
    ):
        with pytest.raises(perfnb.PerfnbError, match=message):
            perfnb.bench(suite_name, **options)
    assert len(perfnb.runs()) == 0


def test_the_fastest_worker_count_is_chosen(monkeypatch):
    class Process:
        def epoch(self, setup):
            assert setup.consumer == "nothing"
            return abs(setup.stock_workers - 6) + 1, 0

    monkeypatch.setattr(suite, "available_cores", lambda: 4)
    assert suite.best_workers(contenders.Setup("", 1, consumer="resnet50"), Process()) == 6


@pytest.mark.filterwarnings("ignore:.*not interleaved")
def test_a_budget_that_hurts_one_case_shows_in_compare():
    for name, slowdown in (("roomy", 1), ("tight", 2)):
        for run in range(3):
            config = {"suite": "ingest", "repeats": 1, "candidates": []}
            record = Record(name, kind="bench", status="finished", config=config)
            for case, seconds in (("small", slowdown), ("large", 1)):
                entry = {"case": case, "name": suite.OURS, "role": "candidate", "bytes": 0}
                config["candidates"].append(
                    entry | {"images": 1, "first_batch": 1, "peak_bytes": 1}
                )
                record.add_metric(f"{case} | {suite.OURS}", seconds + run / 100, 1, 1, False)
            StoreWriter(store.home()).close(record)
    cases = perfnb.compare("roomy", "tight", display=False).cases.set_index("case")
    assert (cases.verdict["small"], cases.speedup["large"]) == ("slower", 1)


def test_the_command_takes_a_folder_sizes_and_a_budget(tmp_path):
    words = ["ingest", str(tmp_path), "--epoch-size", "64", "--max-bytes", "1.5MB", "--ray", "auto"]
    assert parse("bench", words, "perfnb", None) == {
        "suite": "ingest",
        "path": str(tmp_path),
        "epoch_size": [64],
        "max_bytes": 1_500_000,
        "ray": "auto",
    }
    with pytest.raises(perfnb.PerfnbError, match="such as 64MB"):
        parse("bench", ["ingest", "--max-bytes", "lots"], "perfnb", None)


def test_folders_whose_classes_are_unclear_can_be_timed(tmp_path):
    names = "2019/paris/0.png", "2019/rome/1.png", "2020/oslo/2.png"
    write_files(tmp_path, {name: numbered(0) for name in names})
    assert len(samples.opened(tmp_path, batch_size=1)) == 3
