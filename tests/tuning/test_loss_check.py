from math import inf, nan
from types import SimpleNamespace

import pytest
import torch

from perfnb.speedups.base import Effect
from perfnb.tuning.changes import Change
from perfnb.tuning.loss_check import LossCheck, gaps

BASE = [2.0, 1.5, 1.2, 1.0]
THREADS = Change("threads=1", {"threads": 1}, Effect.ROUNDING)
WORKERS = Change("workers=2", {"workers": 2}, Effect.LOADING)


def objection(change, ours, again=BASE, nudged=BASE):
    bench = SimpleNamespace(losses=lambda *_, nudge, **__: nudged, job=torch.ones(1))
    return LossCheck(bench, again, BASE).objection(change, {}, ours, BASE, inf)


@pytest.mark.parametrize(
    ("ours", "theirs", "found"),
    [([4, 1.5], [4, 1, 9], [0, 0.125]), ([nan, inf], [nan, inf], [0, 0]), ([nan], [1], [inf])],
)
def test_gaps(ours, theirs, found):
    assert gaps(ours, theirs) == found


def test_a_late_difference_counts_unless_rounding_alone_makes_one():
    drifted, chaotic = [2.0, 1.5, 1.21, 1.2], [2.0, 1.5, 1.19, 0.9]
    assert "1.21 for 1.2" in objection(THREADS, drifted)
    assert objection(THREADS, drifted, nudged=chaotic) is None
    assert "1.6 for 1.5" in objection(THREADS, [2.0, 1.6, 1.2, 1.0], nudged=chaotic)
    assert "1.21 for 1.2" in objection(WORKERS, drifted, nudged=chaotic)


def test_the_first_loss_always_counts():
    assert "2.1 for 2" in objection(THREADS, [2.1, *BASE[1:]], nudged=[9, 9, 9, 9])


def test_a_change_may_differ_as_identical_trials_do():
    ours = [2.0, 1.4999, 1.1, 0.8]
    assert objection(WORKERS, ours, again=[2.0, 1.5001, 1.3, 1.1]) is None
    assert "1.4999 for 1.5" in objection(WORKERS, ours)
