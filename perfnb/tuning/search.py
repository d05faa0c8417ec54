"""Tries changes one at a time on top of the best so far, then confirms the sum on fresh trials."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import dataclass

from perfnb.analysis.compare.statistics import Verdict, judge
from perfnb.analysis.compare.tune_result import BASELINE, HOPELESS, TUNED, Attempt, Outcome
from perfnb.errors import PerfnbError
from perfnb.recording.timeline import Clock
from perfnb.trials.interleaving import Report, Trials, describe
from perfnb.trials.isolation import OutOfTime
from perfnb.tuning.changes import Change, Changes, Proposal
from perfnb.tuning.loss_check import LossCheck
from perfnb.tuning.trial import Measure
from perfnb.tuning.workbench import Options, Workbench

_WORTHWHILE = 1.03
_MOST_ROUNDS = 10
_CONFIRMING_ROUNDS = 4
_RETRY_GAIN = 1.3
"""A change that did not help is tried again once the step has become this much faster."""


@dataclass
class Budget:
    began: float
    seconds: float
    report: Report
    clock: Clock = time.perf_counter

    @property
    def end(self) -> float:
        """A little is left for storing and showing the result."""
        return self.began + 0.97 * self.seconds - 0.2

    def say(self, activity: str) -> None:
        self.report((self.clock() - self.began) / self.seconds, activity)


class Search:
    """It fills `outcome` in as it goes, so that an interrupted search has something to show."""

    def __init__(
        self, bench: Workbench, changes: Changes, outcome: Outcome, budget: Budget
    ) -> None:
        self.confirmation = Trials((BASELINE, TUNED), bench.state)
        self.warm_up: dict[str, float] = {}
        """Each side's seconds per sample before the confirmation."""
        self._bench, self._changes, self._outcome, self._budget = bench, changes, outcome, budget
        self._clock = budget.clock
        self._options: Options = dict(outcome.baseline)
        self._gain = 1.0
        self._tried_at: dict[str, float] = {}
        """The gain so far when a change was tried; infinite if it is not to be tried again."""

    def run(self) -> None:
        bench, outcome, budget = self._bench, self._outcome, self._budget
        try:
            budget.say("profiling the baseline")
            guide = bench.guide(self._options, budget.end)
            outcome.findings = [finding.message for finding in bench.findings]
            self._baseline = self._best = bench.first_baseline(self._options, guide, budget.end)
        except OutOfTime:
            outcome.out_of_time = True
            return
        outcome.samples = guide.samples
        self.warm_up[BASELINE] = self._baseline.seconds
        self._check = LossCheck(bench, self._baseline.losses, guide.losses)
        with suppress(OutOfTime):
            while (pending := self._pending()) and self._spare() > self._best.took:
                self._try(pending[0], self._spare() / len(pending))
        self._explain_the_rest()
        if self._options != outcome.baseline:
            self._confirm()

    def _spare(self) -> float:
        """The seconds until the search must give way to the confirmation."""
        needed = _CONFIRMING_ROUNDS * (self._baseline.took + self._best.took)
        seconds = self._budget.seconds
        return self._budget.end - min(max(needed, seconds / 4), seconds / 2.5) - self._clock()

    def _proposals(self) -> dict[str, Proposal]:
        found = self._changes.propose(self._options, self._best)
        attempts = self._outcome.attempts.values()
        if any(a.verdict == "rejected" and "workers" in a.options for a in attempts):
            found.update(workers=[], fewer=[])  # any other number would be rejected too
        return found

    def _pending(self) -> list[Change]:
        proposals = self._proposals().values()
        changes = [c for found in proposals if not isinstance(found, str) for c in found]
        fresh = [change for change in changes if change.name not in self._tried_at]
        stale = self._gain / _RETRY_GAIN
        return fresh + [c for c in changes if self._tried_at.get(c.name, math.inf) < stale]

    def _try(self, change: Change, allowance: float) -> None:
        began, options = self._clock(), {**self._options, **change.options}
        deadline, attempts = began + self._spare(), self._outcome.attempts
        latest = {BASELINE: self._best}

        def trial(side: str) -> float:
            self._budget.say(f"trying {change.name}")
            latest[side] = self._bench.measure(
                options if side == TUNED else self._options, deadline
            )
            return latest[side].seconds

        # The first trial is set against the latest of the best so far, which is just behind it.
        trials = Trials((BASELINE, TUNED), self._bench.state, may_fail=[TUNED])
        trials.round(lambda side: trial(side) if side == TUNED else self._best.seconds)
        self._tried_at[change.name] = math.inf
        if not trials.errors and (why := self._disagreement(change, latest[TUNED], deadline)):
            found = _judged(trials)
            attempts[change.name] = Attempt(change.options, "rejected", why, found.speedup, runs=1)
            return
        with suppress(OutOfTime):
            while not trials.errors and not _settled(trials):
                # What a first trial spends on compiling is cached for the next.
                cost = self._best.took + min(latest[TUNED].took, 2 * self._best.took)
                if self._clock() + cost > min(deadline, began + allowance):
                    break
                trials.round(trial)
        error = trials.errors.get(TUNED)
        if isinstance(error, OutOfTime) and TUNED not in latest and change.name in attempts:
            return  # the first attempt stands
        if error is not None and (TUNED not in latest or not isinstance(error, OutOfTime)):
            attempts[change.name] = _failure(change, error)
            return
        found, helps = _judged(trials), _helps(trials)
        notes = [change.caveat] if change.caveat else []
        if found.runs == 1:
            notes.append("too slow to repeat" if _settled(trials) else "no budget for more rounds")
        attempts[change.name] = Attempt(
            change.options, found.verdict, "; ".join(notes), found.speedup, found.low, found.high
        )
        attempts[change.name].runs, attempts[change.name].helped = found.runs, helps
        attempts[change.name].start_up = max(0, latest[TUNED].start_up - latest[BASELINE].start_up)
        self._best = latest[TUNED if helps else BASELINE]
        if helps:
            self._options, self._gain = options, self._gain * found.speedup
        else:
            self._tried_at[change.name] = self._gain

    def _disagreement(self, change: Change, found: Measure, deadline: float) -> str | None:
        losses = found.losses, self._best.losses
        return self._check.objection(change, self._options, *losses, deadline)

    def _explain_the_rest(self) -> None:
        attempts = self._outcome.attempts
        for topic, found in self._proposals().items():
            if not isinstance(found, str):
                for change in found:
                    attempts.setdefault(change.name, _failure(change, OutOfTime()))
            elif not any(name.partition("=")[0] == topic for name in attempts):
                attempts[topic] = Attempt({}, "skipped", found)

    def _confirm(self) -> None:
        """The number of rounds is fixed ahead: stopping on a good result would bias it."""
        bench, trials, end = self._bench, self.confirmation, self._budget.end
        sides = {BASELINE: self._outcome.baseline, TUNED: self._options}
        self._outcome.winner, self.warm_up[TUNED] = dict(self._options), self._best.seconds
        left, cost = 0.9 * (end - self._clock()), self._baseline.took + self._best.took
        stretch = min(3, max(1, left / (_MOST_ROUNDS * cost)))
        rounds = min(_MOST_ROUNDS, max(2, int(left / min(cost * stretch, 2 * cost))))
        with suppress(OutOfTime):
            for turn in range(1, rounds + 1):
                self._budget.say(f"confirming, round {turn} of {rounds}")
                trials.round(lambda side: bench.measure(sides[side], end, stretch).seconds)


def _failure(change: Change, error: Exception) -> Attempt:
    if not isinstance(error, OutOfTime):
        why = str(error) if isinstance(error, PerfnbError) else describe(error)
        return Attempt(change.options, "failed", why)
    compiles = change.name in ("kernels", "torch.compile")
    again = "; what has been compiled is cached, so run tune again" if compiles else ""
    return Attempt(change.options, "untested", f"the budget ran out{again}")


def _judged(trials: Trials) -> Verdict:
    return judge(trials.times[BASELINE], {TUNED: trials.times[TUNED]}, paired=True)[TUNED]


def _gains(trials: Trials) -> list[float]:
    pairs = zip(trials.times[BASELINE], trials.times[TUNED], strict=True)
    return [before / after for before, after in pairs if not math.isnan(after)]


def _settled(trials: Trials) -> bool:
    found = _judged(trials)
    if found.runs < 3:
        return max(_gains(trials)) < HOPELESS
    proven = found.low > 1 and found.speedup >= _WORTHWHILE
    return proven or found.high < _WORTHWHILE + 0.02 or found.runs >= _MOST_ROUNDS


def _helps(trials: Trials) -> bool:
    """Proof is the confirmation's job. Here a clear lead will do, where time allowed no more."""
    found, gains = _judged(trials), _gains(trials)
    if found.low > 1:
        return found.speedup >= _WORTHWHILE
    wins = sum(gain > 1 for gain in gains) / len(gains)
    return wins >= 2 / 3 and found.speedup >= 1 + 0.15 / math.sqrt(len(gains))
