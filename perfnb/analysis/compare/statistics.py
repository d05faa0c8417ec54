"""The statistics under the verdicts: t estimates of a speed-up, and Holm's correction."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import scipy  # it imports `special` on first use; `stats` would take a second

from perfnb.records.rows import Floats

Times = Sequence[float] | Floats
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Estimate:
    """The logarithm of a speed-up. Its standard error is NaN if there are too few times."""

    runs: int
    mean: float
    error: float = math.nan
    freedom: float = math.nan

    @property
    def p(self) -> float:
        if self.error == 0:
            return float(self.mean == 0)
        return 2 * float(scipy.special.stdtr(self.freedom, -abs(self.mean) / self.error))

    def interval(self, alpha: float) -> tuple[float, float, float]:
        """Return the speed-up, and the two ends of its interval."""
        half = scipy.special.stdtrit(self.freedom, 1 - alpha / 2) * self.error
        with np.errstate(over="ignore"):
            speedup, low, high = np.exp([self.mean, self.mean - half, self.mean + half])
        return float(speedup), float(low), float(high)


def exceeds(higher: Floats, lower: Floats) -> bool:
    """Whether one sample of any quantity lies above another by more than their spread explains."""
    most = np.quantile(higher, 0.25, method="lower")  # three quarters or more reach this
    if min(len(higher), len(lower)) < 2:
        return bool(most > lower.max())
    counts = np.array([len(higher), len(lower)])
    scale = max(np.abs(higher).max(), np.abs(lower).max()) or 1  # so that squares cannot overflow
    higher, lower, most = higher / scale, lower / scale, most / scale
    freedom = counts.sum() - 2
    variance = (counts - 1) @ [higher.var(ddof=1), lower.var(ddof=1)] / freedom
    chance = scipy.special.stdtrit(freedom, 0.995) * math.sqrt(variance * (1 / counts).sum())
    # The t test misses runs that blow up, because their spread grows too.
    reach = min(20, scipy.special.stdtrit(len(lower) - 1, 0.995)) * lower.std(ddof=1)
    return bool(higher.mean() - lower.mean() > chance or most > lower.mean() + reach)


def typical(times: Times) -> float:
    """Return the geometric mean, which is what a speed-up compares."""
    logs = known_logs(times)
    return math.exp(logs.mean()) if len(logs) else math.nan


def _valid(times: Times) -> Floats:
    values = np.asarray(times, dtype=np.float64)
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def known_logs(times: Times) -> Floats:
    values = _valid(times)
    return np.log(values[~np.isnan(values)])


def ratios(baseline: Times, candidate: Times) -> Floats:
    """Return the speed-up in each round for which both sides have a time."""
    rounds = min(len(baseline), len(candidate))
    gains = _valid(baseline[:rounds]) / _valid(candidate[:rounds])
    return gains[~np.isnan(gains)]


def paired(baseline: Times, candidate: Times) -> Estimate:
    gains = np.log(ratios(baseline, candidate))
    count = len(gains)
    if count < 2:
        return Estimate(count, gains[0] if count else math.nan)
    return Estimate(count, gains.mean(), gains.std(ddof=1) / math.sqrt(count), count - 1)


def welch(baseline: Times, candidate: Times) -> Estimate:
    sides = known_logs(baseline), known_logs(candidate)
    counts, runs = np.array([len(side) for side in sides]), len(sides[1])
    mean = sides[0].mean() - sides[1].mean() if counts.all() else math.nan
    if counts.min() < 2:
        return Estimate(runs, mean)
    variances = np.array([side.var(ddof=1) for side in sides]) / counts
    total = variances.sum()
    if total < 1e-28:  # The times are constant, so any spread or tiny gap is rounding.
        return Estimate(runs, round(mean, 12), 0.0, counts.sum() - 2)
    freedom = total**2 / (variances**2 / (counts - 1)).sum()
    if counts.min() < 5 and counts.max() >= 2 * counts.min():
        # Welch's degrees of freedom are too many when a few runs agree by chance: they call two
        # runs different from ten identical ones 10% of the time.
        freedom = counts.min() - 1
    return Estimate(runs, mean, math.sqrt(total), freedom)


def holm(p_values: Mapping[Key, float], alpha: float) -> dict[Key, float]:
    """Return the level at which Holm's procedure tests each p-value.

    An interval at that level agrees with the test. The procedure stops at the first p-value that
    it cannot reject, so all larger ones get the same level.
    """
    levels, left = {}, len(p_values)
    for key in sorted(p_values, key=p_values.__getitem__):
        levels[key] = alpha / left
        if p_values[key] < levels[key]:
            left -= 1
    return levels
