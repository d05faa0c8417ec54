"""Thins a run's series to a few hundred points, with step, sample and time axes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from perfnb.records.record import Record
from perfnb.records.rows import Floats

POINTS = 400
STEP_TIME, SPEED, MEMORY = "step time, ms", "samples a second", "memory, MB"


@dataclass(frozen=True)
class Curve:
    step: Floats
    samples: Floats
    seconds: Floats
    value: Floats
    """The mean of each bin of the series."""
    extremes: tuple[Floats, Floats] | None
    """Each bin's minimum and maximum, so that spikes show. None if the series is not binned."""


def interpolate(values: Floats, at: Floats) -> Floats:
    """Index `values` at fractional positions. np.interp would need an axis as long as the run."""
    if not len(values):
        return np.zeros(len(at))
    at = np.clip(at, 0, len(values) - 1)
    below, above = values[np.floor(at).astype(np.intp)], values[np.ceil(at).astype(np.intp)]
    return below + (above - below) * (at % 1)


def _firsts(count: int) -> np.ndarray:
    return np.arange(0, count, -(-count // POINTS))


def _means(values: Floats) -> Floats:
    firsts = _firsts(len(values))
    return np.add.reduceat(values, firsts) / np.diff(firsts, append=len(values))


def curves(record: Record, steps: dict[str, Floats]) -> dict[str, Curve]:
    """Return a curve for each metric of `Run.metrics`, and for step time, speed and memory."""
    samples, in_steps = np.cumsum(steps["samples"]), np.cumsum(steps["wall"])
    # Time outside the steps is known only where a gauge noted both the clock and the step.
    gauges = record.gauges.read()
    noted, times = (gauges[name][gauges["step"] > 0] for name in ("step", "time"))
    outside = np.r_[record.seconds["setup"], times - interpolate(in_steps, noted)]
    noted, outside = np.r_[0, noted], np.maximum.accumulate(outside)

    def curve(step: Floats, value: Floats) -> Curve:
        value, extremes = np.where(np.isfinite(value), value, np.nan), None
        if len(value) > POINTS:
            firsts = _firsts(len(value))
            extremes = np.fmin.reduceat(value, firsts), np.fmax.reduceat(value, firsts)
            step, value = _means(step), _means(value)  # a bin with a NaN in it becomes a gap
        seconds = interpolate(in_steps, step) + np.interp(step, noted, outside)
        return Curve(step.copy(), interpolate(samples, step), seconds, value, extremes)

    rows, found = record.metrics.read(), {}
    codes, windowed = rows["name"].astype(np.int32), rows["whole_phase"] == 0
    for code, name in enumerate(record.metric_names):
        mine = codes == code
        if (points := mine & windowed).any():
            mine = points
        found[name] = curve(rows["step"][mine], rows["value"][mine])
    if count := len(steps["wall"]):
        step = np.arange(count, dtype=np.float64)
        found[STEP_TIME] = curve(step, steps["wall"] * 1e3)
        if record.samples:
            with np.errstate(divide="ignore", invalid="ignore"):
                speed = _means(steps["samples"]) / _means(steps["wall"])
            found[SPEED] = curve(_means(step), speed)
        found[MEMORY] = curve(gauges["step"], gauges["memory_bytes"] / 1e6)
    return found
