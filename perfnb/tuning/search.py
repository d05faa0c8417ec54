"""Tries changes one at a time on top of the best so far, then confirms the sum on fresh trials."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import dataclass

from perfnb.analysis.compare.tune_result import BASELINE, TUNED, Attempt, Outcome, Tuning
from perfnb.analysis.compare.verdict import MOST_ROUNDS, Verdict, judge_rounds
from perfnb.errors import PerfnbError
from perfnb.recording.recorder import Recorder
from perfnb.recording.timeline import Clock
from perfnb.speedups import registry
from perfnb.speedups.base import Profile
from perfnb.trials.interleaving import Report, Trials, describe
from perfnb.trials.isolation import OutOfTime
from perfnb.tuning.changes import Change, Changes, Proposal
from perfnb.tuning.loss_check import LossCheck
from perfnb.tuning.trial import Measure
from perfnb.tuning.workbench import Choice, Workbench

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
        self._options: Choice = dict(outcome.baseline)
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

    def conclude(self, recorder: Recorder) -> None:
        """Record the outcome so far: the attempts, the confirmation's rounds, and the code."""
        outcome, config = self._outcome, self._outcome.as_config(self._budget.seconds)
        for side, first in self.warm_up.items():
            role = "baseline" if side == BASELINE else "candidate"
            config["candidates"].append({"case": "call", "name": side, "role": role, "bytes": 0})
            rounds = self.confirmation.times[side]
            config["repeats"] = len(rounds)
            for turn, seconds in enumerate([first, *rounds]):
                recorder.add_metric(f"call | {side}", seconds * outcome.samples, turn, 1, False)
        recorder.describe(config=config)
        outcome.code = registry.code(self._changes.target, Tuning(recorder.record)._changed)
        recorder.describe(config={"tuning": outcome.encode()})

    def _spare(self) -> float:
        """The seconds until the search must give way to the confirmation."""
        needed = _CONFIRMING_ROUNDS * (self._baseline.took + self._best.took)
        seconds = self._budget.seconds
        return self._budget.end - min(max(needed, seconds / 4), seconds / 2.5) - self._clock()

    def _proposals(self) -> dict[str, Proposal]:
        bench, now = self._bench, self._best
        about = bench.findings, bench.epoch_steps, bench.loading_calls_a_model
        found = self._changes.propose(Profile(now.step, now.shares, self._options, *about))
        attempts = self._outcome.attempts.values()
        if any(a.verdict == "rejected" and "workers" in a.options for a in attempts):
            found.update(workers=[], last=[])  # any other number would be rejected too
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
            while not trials.errors and not _judged(trials).is_settled:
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
        found = _judged(trials)
        helps = found.is_promising
        notes = [change.caveat] if change.caveat else []
        if found.runs == 1:
            notes.append("too slow to repeat" if found.is_settled else "no budget for more rounds")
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
        stretch = min(3, max(1, left / (MOST_ROUNDS * cost)))
        rounds = min(MOST_ROUNDS, max(2, int(left / min(cost * stretch, 2 * cost))))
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
    return judge_rounds(trials.times[BASELINE], trials.times[TUNED])
