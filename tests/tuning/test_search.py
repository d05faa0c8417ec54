"""`tune`'s decisions, on a fake clock and a job whose speed under each option is known."""

import json
import random
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from perfnb.analysis.compare.tune_result import Outcome, Tuning
from perfnb.memory import heap
from perfnb.options import Options
from perfnb.recording.recorder import Recorder
from perfnb.records.diagnosis import Finding
from perfnb.records.record import Record
from perfnb.speedups.base import Effect
from perfnb.training.job import make_job
from perfnb.trials.isolation import OutOfTime
from perfnb.trials.state import State
from perfnb.tuning import changes
from perfnb.tuning.on_copies import OnCopies
from perfnb.tuning.search import Budget, Search
from perfnb.tuning.trial import Measure, Window, measure
from perfnb.views.bench import tune_summary as view
from tests.support.jobs import FakeClock

STOCK = {"prefetch": False, "cache": False, "kernels": False}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(
        "perfnb.tuning.search.random", SimpleNamespace(Random=lambda: random.Random(0))
    )
    for module in ("workers", "threads"):
        monkeypatch.setattr(f"perfnb.speedups.{module}.physical_cores", lambda: 4)
    monkeypatch.setattr(heap, "possible", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


def job(data=None, step=None, accumulate=1):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2))
    data = data or DataLoader(list(torch.ones(100, 1, 2, 2)))
    about = {"steps": 10**9, "accumulate": accumulate, "seed": 0, "plain": True}
    return make_job(Options(model, data, step=step, device="cpu", **about))


class Bench:
    """A step computes for `step` over the `gains` in use, and waits for `load` over the workers."""

    loading_calls_a_model, shapes_vary, epoch_steps = False, False, 100

    def __init__(
        self, gains=(), step=0.02, load=0.0, noise=0.002, effect=None, findings=(), seed=0
    ):
        self.job, self.state, self.findings = job(), State(), list(findings)
        self.clock, self.random, self.log = FakeClock(), random.Random(seed), []
        self.gains, self.step, self.load, self.noise = dict(gains), step, load, noise
        self.effect = effect or (lambda options: None)

    def guide(self, options, deadline):
        return self.measure(options, deadline)

    def first_baseline(self, options, guide, deadline):
        return self.measure(options, deadline)

    def losses(self, options, **_):
        return [self.effect(options) or 2.3]

    def measure(self, options, deadline, stretch=1):
        self.log.append(dict(options))
        step, load = self.step, self.load / (options.get("workers") or 1)
        for key, gain in self.gains.items():
            step /= gain if options.get(key) else 1
        wait = max(0, load - step) if options["prefetch"] or options.get("workers") else load
        seconds = (step + wait) * self.random.lognormvariate(0, self.noise)
        took = 0.1 + max(0.3 * stretch, 5 * seconds)
        self.clock.advance(min(took, max(0, deadline - self.clock.now)))
        if self.clock.now >= deadline:
            raise OutOfTime
        shares = {"data": wait / (step + wait), "optimizer": 0.2}
        return Measure(seconds, 1, shares, [self.effect(options) or 2.3], 0, took)


def tuned(bench, budget=60, held=(), asked=()):
    outcome, record = Outcome(dict(STOCK)), Record("fake", status="finished")
    allowed = Budget(bench.clock.now, budget, lambda *_: None, bench.clock)
    barred = {e: "not asked for" for e in (Effect.PRECISION, Effect.COMPILE) if e not in asked}
    search = Search(OnCopies(bench, {}), changes.Changes(held, barred), outcome, allowed)
    list(search.run())
    assert bench.clock.now - allowed.began <= budget
    search.conclude(Recorder(record))
    record.config = json.loads(json.dumps(record.config, allow_nan=False))
    return Tuning(record)


def test_what_helps_is_kept_and_the_gains_multiply():
    result = tuned(Bench({"cache": 2, "fused": 1.2, "channels_last": 0.7, "threads": 0.6}))
    assert result.options == {**STOCK, "cache": True, "fused": True}
    assert result.speedup == pytest.approx(2.4, rel=0.03)
    table = result.table
    assert table.index[table.kept].tolist() == ["heap retention", "fused optimizer"]
    assert table.speedup["fused optimizer"] == pytest.approx(1.2, rel=0.05)
    assert table.verdict[["channels-last", "prefetch", "bfloat16"]].tolist() == [
        "slower",
        "skipped",
        "skipped",
    ]


def test_noise_alone_is_seldom_taken_for_a_gain():
    results = [tuned(Bench(noise=0.15, seed=seed)) for seed in range(40)]
    assert sum(result._outcome.winner is not None for result in results) > 4
    empty = [result for result in results if result.speedup == 1]
    assert len(empty) >= 38 and all(r.options == STOCK and not r.table.kept.any() for r in empty)
    assert not any("Helped" in view.html(result) for result in empty)


def test_only_settled_rows_say_that_nothing_helps():
    assert "Nothing helps" in view.html(tuned(Bench()))
    jittery = view.html(tuned(Bench(noise=0.6)))
    assert "Nothing helps" not in jittery and "Helped" not in jittery


def test_workers_are_added_until_the_wait_is_gone():
    result = tuned(Bench(step=0.005, load=0.075))
    assert result.options["workers"] == 16 and result.speedup == pytest.approx(16, rel=0.05)


def test_findings_come_first_and_python_bound_loading_gets_no_more_workers_than_cores():
    findings = [
        Finding("gc", "", 0.5, "", "", speedups={"freeze_gc": True}),
        Finding("input", "", 0.3, "", "", "python"),
    ]
    bench = Bench({"freeze_gc": 2}, load=0.3, findings=findings)
    assert tuned(bench).table.index[0] == "gc.freeze"
    assert max(options.get("workers", 0) for options in bench.log) == 4


def test_another_loss_or_an_error_rules_a_change_out_however_fast():
    def effect(options):
        if options.get("channels_last"):
            raise RuntimeError("view size is not compatible")
        return 2.31 if options.get("fused") else None

    result = tuned(Bench({"fused": 3, "cache": 1.5}, effect=effect))
    assert result.options == {**STOCK, "cache": True}
    assert result.table.verdict[["fused optimizer", "channels-last"]].tolist() == [
        "rejected",
        "failed",
    ]
    assert "2.31 for 2.3" in result.table.note["fused optimizer"]


def test_held_settings_are_not_varied_and_those_on_request_are_marked():
    bench = Bench({"cache": 2, "precision": 1.5, "compile": 1.5})
    result = tuned(bench, held=["cache"], asked=["precision", "compile"])
    assert result.options == {**STOCK, "precision": "bfloat16", "compile": True}
    assert "changes the numbers" in result.table.note["bfloat16"]
    assert "start-up" in result.table.note["torch.compile"]
    assert "autocast" in result.code and not any(options["cache"] for options in bench.log)


@pytest.mark.parametrize("step", [0.6, 1.2])
def test_slow_steps_get_the_defaults_tried_together(step):
    result = tuned(Bench({"cache": 2.5, "kernels": 2}, step=step))
    assert result.speedup == pytest.approx(5, rel=0.03)
    assert "heap retention + fused optimizer + kernels" in result.table.index


@pytest.mark.parametrize("step", [5, 20])
def test_a_budget_that_is_too_small_names_one_that_does(step):
    gains = {"cache": 2.5, "kernels": 2}
    text = view.html(tuned(Bench(gains, step=step)))
    assert "Too short to tell" in text
    budget = int(re.search(r"budget of about ([\d,]+) seconds", text)[1].replace(",", ""))
    assert tuned(Bench(gains, step=step), budget).speedup == pytest.approx(5, rel=0.03)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("seconds", [5, 70, 200])
def test_a_trial_of_any_length_carries_its_share_of_an_epochs_start(seconds, accumulate):
    clock = FakeClock()

    class SlowToStart:
        def __iter__(self):
            clock.advance(20)
            return iter([torch.ones(4, 1, 2, 2)] * 40)

    def step(model, batch):
        clock.advance(1)
        return model(batch).sum()

    made = job(SlowToStart(), step, accumulate)
    found, _ = measure(made, Window(2, 3, seconds), 40 // accumulate, 10**6, clock=clock)
    assert found.seconds == pytest.approx((20 + 40) / 160)
    assert found.shares["data"] == pytest.approx(1 / 3)
