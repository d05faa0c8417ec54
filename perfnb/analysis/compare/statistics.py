"""Verdicts from times: t intervals on their logarithms, under Holm's correction.

The sample is a run or a trial, never a step: the steps of one run share whatever state the machine
was in, so a test on them calls most identical set-ups different.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from perfnb.records.rows import Floats

ALPHA = 0.05
MARGIN = 0.02
"""A difference that is shown to be within this is `equivalent`."""

Times = Sequence[float] | Floats
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Verdict:
    speedup: float
    """The baseline's time over the candidate's, as geometric means. Above 1 is faster."""
    low: float
    high: float
    runs: int
    """The candidate's times that count; when paired, the rounds that both sides have."""
    verdict: str
    """A word, and after a comma any caveat: "faster, worse loss"."""

    @property
    def word(self) -> str:
        """What the times alone say."""
        return self.verdict.partition(",")[0]


@dataclass(frozen=True)
class _Estimate:
    """A log speed-up. Its standard error is NaN where there are too few times to tell."""

    mean: float
    error: float = math.nan
    freedom: float = math.nan

    @property
    def p(self) -> float:
        from scipy.special import stdtr  # scipy.stats takes a second to import

        if self.error == 0:
            return float(self.mean == 0)
        return 2 * float(stdtr(self.freedom, -abs(self.mean) / self.error))

    def interval(self, alpha: float) -> tuple[float, float, float]:
        from scipy.special import stdtrit

        half = stdtrit(self.freedom, 1 - alpha / 2) * self.error
        with np.errstate(over="ignore"):
            speedup, low, high = np.exp([self.mean, self.mean - half, self.mean + half])
        return float(speedup), float(low), float(high)


def judge(
    baseline: Times, candidates: Mapping[str, Times], *, paired: bool, margin: float = MARGIN
) -> dict[str, Verdict]:
    """Each candidate against the baseline, from seconds per unit of work, one value a run.

    NaN is a missing time, and a candidate with no other is `failed`. With `paired`, a time's
    position is its round.
    """
    contrasts = {name: (baseline, times) for name, times in candidates.items()}
    return judge_each(contrasts, paired=paired, margin=margin)


def judge_each(
    contrasts: Mapping[Key, tuple[Times, Times]], *, paired: bool, margin: float = MARGIN
) -> dict[Key, Verdict]:
    """`judge` for (baseline, candidate) pairs that need not share a baseline."""
    estimates, counts, found = {}, {}, {}
    for key, (baseline, candidate) in contrasts.items():
        estimate = _paired if paired else _welch
        estimates[key], counts[key] = estimate(_logs(baseline), _logs(candidate))
    levels = _holm({key: e.p for key, e in estimates.items() if not math.isnan(e.error)})
    for key, (_, candidate) in contrasts.items():
        speedup, low, high = estimates[key].interval(levels.get(key, ALPHA))
        word = "failed" if np.isnan(_logs(candidate)).all() else verdict(low, high, margin)
        found[key] = Verdict(speedup, low, high, counts[key], word)
    return found


def of_baseline(times: Times) -> Verdict:
    """The baseline's own row."""
    runs = len(_known(_logs(times)))
    return Verdict(1.0, 1.0, 1.0, runs, "baseline") if runs else FAILED


def interval(log_ratios: Floats) -> tuple[float, float, float]:
    """The geometric mean of paired ratios and its 95% interval, for a comparison on its own."""
    return _paired(log_ratios, np.zeros(len(log_ratios)))[0].interval(ALPHA)


def verdict(low: float, high: float, margin: float = MARGIN) -> str:
    if math.isnan(low):
        return "untested"
    if low >= 1 / (1 + margin) and high <= 1 + margin:
        return "equivalent"
    return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def exceeds(higher: Floats, lower: Floats) -> bool:
    """Whether one sample of any quantity lies above another by more than their spread explains."""
    from scipy.special import stdtrit

    most = np.quantile(higher, 0.25, method="lower")  # three quarters or more reach this
    if min(len(higher), len(lower)) < 2:
        return bool(most > lower.max())
    counts = np.array([len(higher), len(lower)])
    scale = max(np.abs(higher).max(), np.abs(lower).max()) or 1  # or squares could overflow
    higher, lower, most = higher / scale, lower / scale, most / scale
    freedom = counts.sum() - 2
    variance = (counts - 1) @ [higher.var(ddof=1), lower.var(ddof=1)] / freedom
    chance = stdtrit(freedom, 0.995) * math.sqrt(variance * (1 / counts).sum())
    # That t test misses runs that blow up, since their own spread grows with them.
    reach = min(20, stdtrit(len(lower) - 1, 0.995)) * lower.std(ddof=1)
    return bool(higher.mean() - lower.mean() > chance or most > lower.mean() + reach)


def typical(times: Times) -> float:
    """The geometric mean, which is what a speed-up compares."""
    logs = _known(_logs(times))
    return math.exp(logs.mean()) if len(logs) else math.nan


FAILED = Verdict(math.nan, math.nan, math.nan, 0, "failed")


def _logs(times: Times) -> Floats:
    values = np.asarray(times, dtype=np.float64)
    return np.log(np.where(np.isfinite(values) & (values > 0), values, np.nan))


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _paired(baseline: Floats, candidate: Floats) -> tuple[_Estimate, int]:
    rounds = min(len(baseline), len(candidate))
    gains = _known(baseline[:rounds] - candidate[:rounds])
    count = len(gains)
    if count < 2:
        return _Estimate(gains[0] if count else math.nan), count
    return _Estimate(gains.mean(), gains.std(ddof=1) / math.sqrt(count), count - 1), count


def _welch(baseline: Floats, candidate: Floats) -> tuple[_Estimate, int]:
    sides = _known(baseline), _known(candidate)
    counts = np.array([len(side) for side in sides])
    mean = sides[0].mean() - sides[1].mean() if counts.all() else math.nan
    if counts.min() < 2:
        return _Estimate(mean), len(sides[1])
    variances = np.array([side.var(ddof=1) for side in sides]) / counts
    total = variances.sum()
    if total < 1e-28:  # constant times: what is left is rounding, in the means too
        return _Estimate(round(mean, 12), 0.0, counts.sum() - 2), len(sides[1])
    freedom = total**2 / (variances**2 / (counts - 1)).sum()
    if counts.min() < 5 and counts.max() >= 2 * counts.min():
        # A few runs that agree by chance would borrow the many's degrees of freedom: Welch's own
        # number calls two runs different from ten identical ones 10% of the time.
        freedom = counts.min() - 1
    return _Estimate(mean, math.sqrt(total), freedom), len(sides[1])


def _holm(p_values: Mapping[Key, float]) -> dict[Key, float]:
    """The level at which Holm's procedure tests each; an interval at it agrees with the test.

    The procedure stops at the first that it cannot reject, so all the rest keep that one's level.
    """
    levels, left = {}, len(p_values)
    for key in sorted(p_values, key=p_values.__getitem__):
        levels[key] = ALPHA / left
        if p_values[key] < levels[key]:
            left -= 1
    return levels
