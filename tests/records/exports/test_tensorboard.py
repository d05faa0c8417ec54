"""Logs are read back with TensorBoard's own reader."""

import errno
import shutil
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import perfnb
from perfnb import PerfnbError
from perfnb.records.exports import tensorboard
from perfnb.records.exports.scalars import Scalars
from perfnb.records.exports.tensorboard import TensorBoardWriter
from perfnb.records.record import Record
from tests.support import jobs


def read(directory):
    """(step, value, wall time) by run and tag."""
    reader = EventMultiplexer(size_guidance={"scalars": 0}).AddRunsFromDirectory(str(directory))
    reader.Reload()
    return {
        run: {
            tag: [(e.step, e.value, e.wall_time) for e in reader.Scalars(run, tag)]
            for tag in tags["scalars"]
        }
        for run, tags in reader.Runs().items()
    }


def values(points):
    return {step: pytest.approx(value, rel=1e-6) for step, value, _ in points}


def step(record, loss=1.0):
    record.add_step(1, 8, 0.1, 0.1, 0.1, 0.1, 0.1)
    record.add_metric("train/loss", loss, len(record.steps) - 1, 1, False)


def test_the_log_holds_the_runs_numbers_and_is_the_same_live_or_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(TensorBoardWriter, "interval", 0)
    model = jobs.classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    run = jobs.train(
        model,
        jobs.loader(50, 2),
        val=jobs.loader(),
        epochs=2,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        kernels=False,
        tensorboard=tmp_path / "live",
    )
    for _ in range(2):
        folder = perfnb.export(run.id, tmp_path / "later", to="tensorboard")
    assert read(tmp_path / "live") == read(tmp_path / "later")
    log = read(tmp_path / "later")[folder.name]
    steps = [0, 10, 20, 24, 30, 40, 49]
    for tag in ("train/loss", "train/lr", "speed/samples_per_second"):
        assert [point[0] for point in log[tag]] == steps
    for name in set(run.metrics.name):
        assert values(log[name]) == jobs.series(run, name).to_dict()
    assert values(log["train/lr"])[49] == 0.25
    assert values(log["epoch/train/loss"]) == dict(
        zip((24, 49), run.epochs["train/loss"], strict=True)
    )
    for name, best in run.best.value.items():
        assert values(log[f"best/{name}"])[49] == best
    window = run.steps.loc[41:49].drop(run._record.sampled, errors="ignore")
    assert values(log["speed/samples_per_second"])[49] == window.samples.sum() / window.wall.sum()
    assert values(log["speed/forward_ms"])[49] == 1e3 * window.forward.mean()


def test_the_best_so_far_follows_its_direction_and_passes_over_nan(tmp_path):
    record = Record("r")
    for at, value in enumerate([float("nan"), 0.9, 0.4, 0.6]):
        step(record)
        for name in ("val/loss", "val/accuracy", "val/unknown"):
            record.add_metric(name, value, at, at + 1, True)
    (log,) = read(tensorboard.write(record, tmp_path)).values()
    assert values(log["best/val/loss"]) == {1: 0.9, 2: 0.4, 3: 0.4}
    assert values(log["best/val/accuracy"]) == {1: 0.9, 2: 0.9, 3: 0.9}
    assert "best/val/unknown" not in log


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["step", "metric", "mean", "epoch", "read"]), max_size=40))
def test_when_a_record_is_read_changes_nothing(actions):
    """On CUDA, metrics come ahead of their steps' rows."""
    record, epoch, ahead = Record("r", config={"log_every": 3}), 1, 0
    live, points = Scalars(record), []

    def flat(scalars, ended):
        return [
            (tag, at, value, scalars.time_of(at))
            for at, found in scalars.new(ended)
            for tag, value in found.items()
        ]

    for turn, action in enumerate(actions):
        if action == "step":
            record.add_step(epoch, 4, turn, 1, 1, 1, 1)
        elif action == "read":
            points += flat(live, False)
        elif action == "epoch":
            epoch += 1
        else:
            record.add_metric("train/loss", turn, ahead, epoch, action == "mean")
            ahead += 1
    assert sorted(points + flat(live, True)) == sorted(flat(Scalars(record), True))


def test_runs_of_one_name_get_a_folder_each_inside_the_directory(tmp_path):
    for _ in range(2):
        step(record := Record("../x"))
        assert tensorboard.write(record, tmp_path / "logs").parent == tmp_path / "logs"
    assert len(read(tmp_path / "logs")) == 2


def test_a_log_that_is_removed_in_mid_run_comes_back_whole(tmp_path):
    record, writer = Record("r"), TensorBoardWriter(tmp_path / "logs")
    for loss in (1, 2):
        shutil.rmtree(tmp_path / "logs", ignore_errors=True)
        step(record, loss)
        writer.update(record)
    (log,) = read(tmp_path / "logs").values()
    assert values(log["train/loss"]) == {0: 1, 1: 2}


def test_a_full_disk_costs_one_warning_and_the_end_tries_again(tmp_path, monkeypatch):
    def full(_, file, ended):
        file.write(b"torn")
        raise OSError(errno.ENOSPC, "No space left on device")

    record, writer = Record("r"), TensorBoardWriter(tmp_path)
    step(record, 1)
    writer.update(record)
    with monkeypatch.context() as patch, pytest.warns(match="No space left") as warned:
        patch.setattr(tensorboard._Log, "_append", full)
        for loss in (2, 3):
            step(record, loss)
            writer.update(record)
    writer.close(record)
    (log,) = read(tmp_path).values()
    assert len(warned) == 1 and values(log["train/loss"]) == {0: 1, 1: 2, 2: 3}


def test_mistakes_are_refused_before_training(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    for directory in (True, "", tmp_path / "file", tmp_path / "file" / "logs"):
        with pytest.raises(PerfnbError, match="path"):
            TensorBoardWriter(directory)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(PerfnbError, match="pip install tensorboard"):
        TensorBoardWriter(tmp_path)
