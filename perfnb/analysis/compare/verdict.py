"""Decides whether a candidate is faster than a baseline. Every threshold for that is here.

`judge` puts a t interval on the logarithms of the times, with Holm's correction for several
candidates. Each time must be that of a whole run or trial. The steps of one run share the state
of the machine, so a test on steps would call most identical set-ups different.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from perfnb.analysis.compare import statistics
from perfnb.analysis.compare.statistics import Key, Times

ALPHA = 0.05
MARGIN = 0.02
"""A difference that is shown to be smaller than this is `equivalent`."""
MOST_ROUNDS = 30
"""A search times no pair of set-ups for more rounds than this."""
HOPELESS = 0.5
"""A search drops a change at once if it runs at less than this share of the baseline's speed."""
_WORTHWHILE = 1.03
"""A search keeps no smaller speed-up, even a proven one."""
_FEW_ROUNDS = 3
_ENOUGH_ROUNDS, _PRECISION = 15, 0.035
CLEAR_GAIN = 1.25
"""With too few rounds for proof, a candidate must win every round by this much."""
_SHORT_TRIAL_GAIN = 1.05


@dataclass(frozen=True)
class Verdict:
    speedup: float
    """The baseline's time over the candidate's, as geometric means. Above 1 is faster."""
    low: float
    high: float
    runs: int
    """The number of the candidate's times, or of the rounds that both sides have if paired."""
    verdict: str
    """A word, and after a comma any caveat: "faster, worse loss"."""
    gains: tuple[float, ...] = field(default=(), repr=False)
    """The speed-up in each round, if the times are paired."""

    @property
    def word(self) -> str:
        """The verdict without its caveat."""
        return self.verdict.partition(",")[0]

    @property
    def row(self) -> tuple[float, float, float, int, str]:
        return self.speedup, self.low, self.high, self.runs, self.verdict

    def is_over(self, limit: float) -> bool:
        """Whether the candidate is proven to be slower by more than `limit` (0.05 is 5%)."""
        return self.high * (1 + limit) < 1

    def is_within(self, limit: float) -> bool:
        """Whether the candidate is proven to be slower by at most `limit`."""
        return self.low * (1 + limit) >= 1

    @property
    def is_settled(self) -> bool:
        """Whether a search can stop adding rounds to this paired comparison."""
        if self.runs < _FEW_ROUNDS:
            return max(self.gains, default=math.inf) < HOPELESS
        proven = self.low > 1 and self.speedup >= _WORTHWHILE
        return proven or self.high < _WORTHWHILE + MARGIN or self.runs >= MOST_ROUNDS

    @property
    def is_precise(self) -> bool:
        """Whether a confirmation can end. It ignores the gain itself, which would bias it."""
        return self.runs >= _ENOUGH_ROUNDS and self.high <= self.low * (1 + 2 * _PRECISION)

    @property
    def is_promising(self) -> bool:
        """Whether a search should keep the change for now. A clear lead is enough, unproven."""
        if self.low > 1:
            return self.speedup >= _WORTHWHILE
        mostly_wins = 3 * sum(gain > 1 for gain in self.gains) >= 2 * len(self.gains) > 0
        return mostly_wins and self.speedup >= 1 + 0.15 / math.sqrt(self.runs)

    @property
    def holds(self) -> bool:
        """Whether these fresh, paired rounds confirm the winner of a search."""
        is_clear = 0 < len(self.gains) <= _FEW_ROUNDS and min(self.gains) >= CLEAR_GAIN
        return self.verdict == "faster" or is_clear

    @property
    def is_proof(self) -> bool:
        """A stricter `holds`, for new searches: one false claim in 200 confirmations at most.

        A search offers a lucky winner to many confirmations on a busy machine, so 95% is too lax.
        """
        if self.runs < 2:
            return False
        is_plain = min(self.gains) >= (CLEAR_GAIN if self.runs > 2 else CLEAR_GAIN**2)
        low = statistics.paired(self.gains, [1.0] * self.runs).interval(ALPHA / 5)[1]
        return self.holds and (low > 1 + MARGIN / 2 or is_plain)


FAILED = Verdict(math.nan, math.nan, math.nan, 0, "failed")
UNTESTED = Verdict(math.nan, math.nan, math.nan, 0, "untested")


def judge(
    baseline: Times, candidates: Mapping[str, Times], *, paired: bool, margin: float = MARGIN
) -> dict[str, Verdict]:
    """Judge each candidate against the baseline, from one time per run.

    NaN is a missing time, and a candidate without any time has `failed`. With `paired`, times at
    the same position come from the same round.
    """
    pairs = {name: (baseline, times) for name, times in candidates.items()}
    return judge_each(pairs, paired=paired, margin=margin)


def judge_rounds(baseline: Times, candidate: Times) -> Verdict:
    """Judge one candidate that was timed in turns with the baseline."""
    return judge(baseline, {"": candidate}, paired=True)[""]


def judge_each(
    pairs: Mapping[Key, tuple[Times, Times]], *, paired: bool, margin: float = MARGIN
) -> dict[Key, Verdict]:
    """Like `judge`, for (baseline, candidate) pairs that need not share a baseline."""
    estimate = statistics.paired if paired else statistics.welch
    estimates = {key: estimate(*pair) for key, pair in pairs.items()}
    tested = {key: e.p for key, e in estimates.items() if not math.isnan(e.error)}
    levels, verdicts = statistics.holm(tested, ALPHA), {}
    for key, (baseline, candidate) in pairs.items():
        speedup, low, high = estimates[key].interval(levels.get(key, ALPHA))
        word = word_for(low, high, margin) if len(statistics.known_logs(candidate)) else "failed"
        gains = tuple(statistics.ratios(baseline, candidate).tolist()) if paired else ()
        verdicts[key] = Verdict(speedup, low, high, estimates[key].runs, word, gains)
    return verdicts


def of_baseline(times: Times) -> Verdict:
    """Return the baseline's own row in a table of verdicts."""
    runs = len(statistics.known_logs(times))
    return Verdict(1.0, 1.0, 1.0, runs, "baseline") if runs else FAILED


def word_for(low: float, high: float, margin: float = MARGIN) -> str:
    """Name what the interval of a speed-up shows."""
    if math.isnan(low):
        return "untested"
    if low >= 1 / (1 + margin) and high <= 1 + margin:
        return "equivalent"
    return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def wins_short_trial(speedup: float) -> bool:
    """Whether to act on a speed-up that was timed only once, as inside a training run."""
    return speedup >= _SHORT_TRIAL_GAIN


def looks_slower(before: Times, after: Times, margin: float) -> bool:
    """Whether most rounds of one benchmark are slower than most of another. This is no proof."""
    return bool(np.nanpercentile(after, 25) > np.nanpercentile(before, 75) * (1 + margin))
