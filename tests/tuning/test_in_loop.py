"""What `autotune`'s search claims, for a loop whose step times are made up."""

import math
import random
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from perfnb.analysis.compare.tune_result import Outcome, Tuning
from perfnb.loops.survey import Survey
from perfnb.memory import heap
from perfnb.options import DEFAULTS, EFFECTS, OFF
from perfnb.recording.recorder import Recorder
from perfnb.records.record import STEP_PHASES, Record
from perfnb.speedups.base import Effect
from perfnb.speedups.target import Target
from perfnb.tuning import search as searching
from perfnb.tuning.changes import Changes
from perfnb.tuning.in_loop import InLoop
from perfnb.tuning.live_tuner import Leader, Plans

SHARES = {"forward": 0.3, "backward": 0.5, "optimizer": 0.2}
MODEL = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2))


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    shuffler = random.Random(0)
    monkeypatch.setattr(searching, "random", SimpleNamespace(Random=lambda: shuffler))
    monkeypatch.setattr("perfnb.speedups.threads.physical_cores", lambda: 4)
    monkeypatch.setattr(heap, "possible", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


def step_times(seed, steps, noise):
    """20 ms, with jitter, a warm-up, drift, spells with a busy neighbour, and rare stalls."""
    draw, at = np.random.default_rng(seed), np.arange(steps)
    drift = draw.normal(0, noise / 20, steps).cumsum() + draw.normal(0, 2 * noise) * at / steps
    is_busy = (draw.random(steps) < 0.02).cumsum() % 2
    stalls = (draw.random(steps) < 0.03) * draw.pareto(1.5, steps) * 5 * noise
    usual = np.exp(draw.normal(0, noise, steps) + drift) * (1 + 0.5 * np.exp(-at / 20))
    return 0.02 * (usual * (1 + 3 * noise * is_busy) + stalls)


class Loop:
    """Stands in for the record, the observation and the interceptor."""

    loading_calls_a_model, planned_steps = False, None

    def __init__(self):
        self.chosen, self.walls, self.steps, self.survey = {}, [], self, Survey()
        target = Target([MODEL], [torch.optim.Adam(MODEL.parameters())], own_loop=True)
        self.job, self.progress = SimpleNamespace(target=lambda: target), SimpleNamespace(steps=0)

    def switch(self, chosen):
        self.chosen = dict(chosen)

    def flush(self):
        pass

    def __len__(self):
        return len(self.walls)

    def read(self, start):
        wall = np.array(self.walls[start:])
        phases = {phase: wall * SHARES.get(phase, 0) for phase in STEP_PHASES}
        return {"wall": wall, "samples": np.full(len(wall), 8), "epoch": wall * 0, **phases}


def tuned(times, gains, is_length_known):
    loop, recorder = Loop(), Recorder(Record("tune", kind="tune"))
    outcome = Outcome({name: OFF[name] for name in DEFAULTS})
    bench = InLoop(loop, loop, loop, len(times) if is_length_known else None, lambda: math.inf)
    changes = Changes((), {Effect(name): "not allowed" for name in EFFECTS})
    budget = searching.Budget(0, 60, lambda *_: None, bench.clock)
    search = searching.Search(bench, changes, outcome, budget)
    leader = Leader(search, bench, loop, recorder, Plans())
    for done, seconds in enumerate(times):
        before, loop.progress.steps = loop.chosen, done
        leader.between_steps(done)
        gain = math.prod(gains.get(name, 1) for name in loop.chosen)
        loop.walls.append(seconds / gain * (1 if loop.chosen == before else 2))
    leader.finish()
    search.conclude(recorder)
    return Tuning(recorder.record), loop.chosen


def test_speedups_that_do_nothing_are_hardly_ever_claimed():
    claims = 0
    for seed in range(100):
        times = step_times(seed, steps=(100, 300, 1000)[seed % 3], noise=(0.05, 0.25)[seed % 2])
        tuning, _ = tuned(times, {}, is_length_known=seed % 5 < 3)
        claims += tuning.speedup != 1
    assert claims <= 2


@pytest.mark.parametrize("gains", [{"kernels": 1.6, "fused": 1.15}, {"cache": 1.25}], ids=str)
def test_a_real_gain_is_found_stays_on_and_is_claimed_within_a_tenth(gains):
    right = 0
    for seed in range(10):
        tuning, left_on = tuned(step_times(seed, 2000, noise=0.08), gains, seed % 2)
        assert left_on == {name: value for name, value in tuning.options.items() if value}
        real = math.prod(gains.get(name, 1) for name in left_on)
        right += max(gains, key=gains.get) in left_on and abs(tuning.speedup / real - 1) <= 0.1
    assert right >= 9


def test_a_rank_that_cannot_wait_for_rank_0_makes_all_stop_tuning(monkeypatch):
    monkeypatch.setattr("perfnb.tuning.live_tuner._PATIENCE", timedelta(milliseconds=1))
    first, second = Plans(store := torch.distributed.HashStore()), Plans(store)
    assert first.post(({"fused": True}, 5)) == second.take() == ({"fused": True}, 5)
    assert second.take() == first.post(({"cache": True}, 9)) == ({}, math.inf)
