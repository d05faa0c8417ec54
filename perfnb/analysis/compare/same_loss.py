"""Whether one group of runs has a much higher loss than another, at the same point of training."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from perfnb.analysis.compare import statistics
from perfnb.analysis.compare.curves import Curve
from perfnb.analysis.compare.run_summary import Runs, RunSummary
from perfnb.records.rows import Floats

_BINS = 40
_FEW_STEPS = 10
_END, _EARLIER, _MUCH_EARLIER = (0.75, 1.0), (0.5, 0.75), (0.25, 0.5)
"""Stretches of training, as shares of the length that both groups have."""
_NEGLIGIBLE = 1e-3
"""A loss below this share of its fall since the first step counts as converged to zero."""


class _Large(NamedTuple):
    """A gap is large if it reaches both shares, or if one loss is `ratio` times the other."""

    of_loss: float
    of_descent: float
    ratio: float


_REPEATED = _Large(0.05, 0.1, 2)
_ROUGH = _Large(0.15, 0.3, 4)
"""For other batch sizes, and for the validation loss, which jumps about more."""
_ONE_DRAW = _Large(0.5, 0.3, 4)
"""For one run or one seed on each side, where the spread between seeds is unknown."""


class Gap(NamedTuple):
    metric: str
    higher: float
    lower: float
    point: str  # such as "1,200 steps"


def diverged(runs: Runs) -> list[RunSummary]:
    """Return the runs that ended with a loss of NaN or infinity."""
    return [run for run in runs if any(map(_ends_in_nan, run.losses.values()))]


def _ends_in_nan(curve: Curve) -> bool:
    """Whether the loss turned NaN and mostly stayed so. An occasional bad batch does not count."""
    bad = np.isnan(curve.value)
    return bool(bad[-1:].any() and bad[bad.argmax() :].mean() > 0.5)


def gap(higher: Runs, lower: Runs) -> Gap | None:
    """Return the gap if the loss of `higher` is much higher, and by more than chance.

    A larger batch learns less per sample and a smaller one less per step. So where the batch sizes
    differ, a group must be behind by both measures.
    """
    seeds = [{run.config.get("seed") for run in side} for side in (higher, lower)]
    one_seed_each = all(len(side) == 1 and None not in side for side in seeds)
    one_draw = seeds[0] != seeds[1] if one_seed_each else min(len(higher), len(lower)) < 2
    close, rough = (_ONE_DRAW, _ONE_DRAW) if one_draw else (_REPEATED, _ROUGH)
    batches = [np.median([run.batch for run in side]) for side in (higher, lower)]
    if min(batches) > 0 and not math.isclose(*batches, rel_tol=0.05):
        if min(run.steps for run in (*higher, *lower)) < _FEW_STEPS:
            rough = _ONE_DRAW  # the loss of the very first batch then weighs much
        by_step = _gap(higher, lower, "train/loss", "steps", _MUCH_EARLIER, rough)
        return by_step and _gap(higher, lower, "train/loss", "samples", _MUCH_EARLIER, rough)
    found = _gap(higher, lower, "train/loss", "steps", _EARLIER, close)
    return found or _gap(higher, lower, "val/loss", "steps", _EARLIER, rough)


def _gap(
    higher: Runs, lower: Runs, metric: str, axis: str, earlier: tuple[float, float], large: _Large
) -> Gap | None:
    ours, theirs = (_series(side, metric, axis) for side in (higher, lower))
    if not ours or not theirs:
        return None
    every = [*ours, *theirs]
    length = min(series.length for series in every)
    # The last value stands for the rest of its bin, which is fair only if the bins are the same.
    is_aligned = all(np.array_equal(series.at, every[0].at) for series in every)
    end = length if is_aligned else min(series.at[-1] for series in every)
    if end < max(series.at[0] for series in every):
        return None
    highs, lows = (np.array([s.mean(end, _END) for s in side]) for side in (ours, theirs))
    high, low = float(np.median(highs)), float(np.median(lows))
    our_start, start = (_start(side) for side in (higher, lower))
    descent = max(0.0, start - low)
    # A moderate gap that was there at the first step comes from the random initial weights.
    head_start = min(max(0.0, our_start - start), abs(low) / 2)

    # A share of the descent suits losses of any sign or offset, and a ratio those that near zero.
    is_large = high - low - head_start > max(large.of_descent * descent, large.of_loss * abs(low))
    is_multiple = low >= 0 and high > large.ratio * max(low, _NEGLIGIBLE * descent)
    # On a steep part of the curve, a lag of a few steps makes a large gap that means nothing.
    before = max(low, float(np.median([series.mean(end, earlier) for series in theirs])))
    own, other = (float(np.median([s.noise(end) for s in side])) for side in (ours, theirs))
    noise = math.hypot(min(own, 4 * other), other)  # capped, or a diverging loss would hide itself
    if (is_large or is_multiple) and high - before > 4 * noise and statistics.exceeds(highs, lows):
        return Gap(metric, high, low, f"{length:,.0f} {axis}")
    return None


def _start(runs: Runs) -> float:
    firsts = [series.value[0] for series in _series(runs, "train/loss", "steps")]
    return float(np.median(firsts)) if firsts else math.nan


class _Series(NamedTuple):
    """One run's loss at evenly spaced points."""

    at: Floats
    value: Floats
    length: float

    def mean(self, end: float, stretch: tuple[float, float]) -> float:
        return float(np.interp(end * np.linspace(*stretch, _BINS), self.at, self.value).mean())

    def noise(self, end: float) -> float:
        """The standard error of the mean up to `end`, from the scatter around the local trend."""
        values = self.value[1:][self.at[1:] <= end]
        if len(values) < 6:
            return 0.0
        bends = np.diff(values[len(values) // 3 :], 2)
        deviation = np.median(np.abs(bends)) / (0.675 * math.sqrt(6))  # as for a normal variable
        return float(deviation / math.sqrt(len(values) * (_END[1] - _END[0])))


def _series(runs: Runs, metric: str, axis: str) -> list[_Series]:
    found = []
    for curve in (run.losses[metric] for run in runs if metric in run.losses):
        finite = ~np.isnan(curve.value)
        ends, value = (curve.step + 1 if axis == "steps" else curve.samples)[finite], curve.value
        if finite.any():
            is_windowed = metric.startswith("train/") and ends[-1] > ends[0]
            points = _binned(ends, value[finite]) if is_windowed else (ends, value[finite])
            found.append(_Series(*points, ends[-1]))
    return found


def _binned(ends: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the first loss, and then the mean in each bin of equal width, at its centre.

    A logged training loss is a mean over a window, and the last window of an epoch is shorter.
    """
    count = int(np.clip((ends[-1] - ends[0]) // np.diff(ends).max(), 1, _BINS))
    edges = np.linspace(ends[0], ends[-1], count + 1)
    overlap = np.minimum(edges[1:, None], ends[1:]) - np.maximum(edges[:-1, None], ends[:-1])
    means = (overlap.clip(0) * values[1:]).sum(axis=1) / np.diff(edges)
    return np.r_[ends[0] / 2, (edges[:-1] + edges[1:]) / 2], np.r_[values[0], means]
