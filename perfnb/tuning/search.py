"""Tries changes one at a time on top of the best so far, then confirms the sum on fresh trials."""

from __future__ import annotations

import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from perfnb.analysis.compare.tune_result import BASELINE, TUNED, Attempt, Outcome
from perfnb.analysis.compare.verdict import CLEAR_GAIN, Verdict, judge_rounds
from perfnb.errors import PerfnbError
from perfnb.options import DEFAULTS, OFF
from perfnb.recording.recorder import Recorder
from perfnb.recording.timeline import Clock
from perfnb.speedups import registry
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.trials.interleaving import Report, describe
from perfnb.trials.isolation import OutOfTime
from perfnb.tuning.bench import Bench, Choice, Waiting
from perfnb.tuning.changes import Change, Changes, Proposal, bundle
from perfnb.tuning.trial import Measure

_CONFIRMING_ROUNDS = range(4, 61)
_SEARCHING_ROUNDS = 3
"""A change is not tried alone unless it can get this many rounds."""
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

    @property
    def spent(self) -> float:
        return self.clock() - self.began

    def say(self, activity: str) -> None:
        self.report(self.spent / self.seconds, activity)


class _Rounds:
    """Two set-ups, timed in pairs. The order in each pair is random, which cancels any drift."""

    def __init__(self, bench: Bench, baseline: Choice, tuned: Choice) -> None:
        self.sides = {BASELINE: baseline, TUNED: tuned}
        self.times: dict[str, list[float]] = {BASELINE: [], TUNED: []}
        self.latest: dict[str, Measure] = {}
        self.error: Exception | None = None
        """What the tuned side raised, other than running out of time."""
        self._bench, self._shuffler = bench, random.Random()

    @property
    def verdict(self) -> Verdict:
        return judge_rounds(self.times[BASELINE], self.times[TUNED])

    def add(
        self, deadline: float, stretch: float = 1, known: Measure | None = None
    ) -> Waiting[None]:
        """Time one more pair. `known` stands in for the baseline's half."""
        pair = {} if known is None else {BASELINE: known}
        for side in self._shuffler.sample(list(self.sides), 2):
            try:
                if side not in pair:
                    pair[side] = yield from self._bench.measure(self.sides[side], deadline, stretch)
            except Exception as error:
                if side == BASELINE or isinstance(error, OutOfTime):
                    raise
                self.error = error.with_traceback(None)  # frees a trial that ran out of memory
                return
        self.latest = pair
        for side, found in pair.items():
            self.times[side].append(found.seconds)


class Search:
    """It fills `outcome` in as it goes, so that an interrupted search has something to show."""

    def __init__(self, bench: Bench, changes: Changes, outcome: Outcome, budget: Budget) -> None:
        self._bench, self._changes, self._outcome, self._budget = bench, changes, outcome, budget
        self._options: Choice = dict(outcome.baseline)
        self._confirmation: _Rounds | None = None
        self._gain = 1.0
        self._proposed: dict[str, Proposal] = {}
        self._barred: tuple[Speedup | None, float] = None, 1.0
        self._tried_at: dict[str, float] = {}
        """The gain so far when a change was tried; infinite if it is not to be tried again."""

    @property
    def chosen(self) -> Choice:
        """The winner if it has been confirmed, or else the baseline."""
        is_proven = self._confirmation is not None and self._confirmation.verdict.is_proof
        return self._options if is_proven else self._outcome.baseline

    def run(self) -> Waiting[None]:
        bench, outcome, budget = self._bench, self._outcome, self._budget
        try:
            budget.say("measuring the baseline")
            self._baseline = self._best = yield from bench.baseline(self._options, budget.end)
        except OutOfTime:
            outcome.out_of_time, outcome.spent = True, budget.spent
            outcome.needs = bench.how_much(10 * budget.spent, budget.seconds)
            return
        outcome.samples, self._all_time = self._baseline.samples, self._left()
        outcome.findings = [finding.message for finding in self._profile().findings]
        with suppress(OutOfTime):
            while (pending := self._pending()) and self._spare() >= self._least_for_a_change():
                together = self._next(pending)
                yield from self._try(together, self._spare() * len(together) / len(pending))
        with suppress(OutOfTime):
            if self._options != outcome.baseline:
                yield from self._confirm()
            elif pending := self._pending():
                yield from self._confirm_untried([pending[0], *_defaults(pending[1:])])
        self._explain_the_rest()

    def conclude(self, recorder: Recorder) -> None:
        """Record the outcome so far: the attempts, the confirmation's rounds, and the code."""
        outcome, rounds = self._outcome, self._confirmation
        outcome.is_proven = self.chosen is self._options
        config = outcome.as_config(self._budget.seconds)
        for side, times in rounds.times.items() if rounds and rounds.latest else ():
            role = "baseline" if side == BASELINE else "candidate"
            config["candidates"].append({"case": "call", "name": side, "role": role, "bytes": 0})
            config["repeats"] = len(times)
            warm_up = self._baseline if side == BASELINE else self._best  # a benchmark's round 0
            for turn, seconds in enumerate([warm_up.seconds, *times]):
                recorder.add_metric(f"call | {side}", seconds * outcome.samples, turn, 1, False)
        before = {**OFF, **outcome.baseline}
        changed = {k: v for k, v in self.chosen.items() if v is not OFF[k] and v != before[k]}
        outcome.snippet = registry.code(self._bench.target(), changed)
        recorder.describe(config={**config, "tuning": outcome.encode()})

    def best_barred(self) -> tuple[Speedup, float] | None:
        """A speed-up that was not allowed, if it promises more than any that was tried."""
        speedup, gain = self._barred
        gains = [attempt.speedup for attempt in self._outcome.attempts.values() if attempt.helped]
        return (speedup, gain) if speedup and gain > max([CLEAR_GAIN, *gains]) else None

    def _profile(self) -> Profile:
        return self._bench.profile(self._options, self._best)

    def _left(self) -> float:
        return min(self._budget.end - self._budget.clock(), self._bench.seconds_left(self._best))

    def _round_cost(self) -> float:
        return self._baseline.took + self._best.took

    def _spare(self) -> float:
        """The seconds until the search must give way to the confirmation."""
        needed = _CONFIRMING_ROUNDS.start * self._round_cost()
        return self._left() - min(max(needed, self._all_time / 4), self._all_time / 2.5)

    def _least_for_a_change(self) -> float:
        return (2 * _SEARCHING_ROUNDS - 1) * self._best.took

    def _proposals(self) -> dict[str, Proposal]:
        """The user's objects may be freed before the block ends; then the last answer stands."""
        target, profile = self._bench.target(), self._profile()
        if target.models or target.optimizers or not self._proposed:
            self._proposed = self._changes.propose(target, profile)
        if target.loaders:
            self._barred = self._changes.best_barred(target, profile)
        return self._proposed

    def _pending(self) -> list[Change]:
        proposals = self._proposals().values()
        changes = [c for found in proposals if not isinstance(found, str) for c in found]
        fresh = [change for change in changes if change.name not in self._tried_at]
        stale = self._gain / _RETRY_GAIN
        return fresh + [c for c in changes if self._tried_at.get(c.name, math.inf) < stale]

    def _next(self, pending: list[Change]) -> list[Change]:
        """The first change or, if there is no time for each, all of `train`'s defaults at once."""
        has_time = self._spare() >= len(pending) * self._least_for_a_change()
        defaults = _defaults(pending)
        return pending[:1] if has_time or pending[0] not in defaults else defaults

    def _try(self, together: list[Change], allowance: float) -> Waiting[None]:
        clock, change = self._budget.clock, bundle(together)
        began, deadline = clock(), clock() + self._spare()
        rounds = _Rounds(self._bench, self._options, {**self._options, **change.options})
        self._budget.say(f"trying {change.name}")
        # The first trial is set against the latest of the best so far, which is just behind it.
        yield from rounds.add(deadline, known=self._best)
        if (note := self._vet(together, rounds, deadline)) is None:
            return
        limits = self._bench.rounds
        with suppress(OutOfTime):
            while not rounds.error and (found := rounds.verdict).runs < limits[-1]:
                # What a first trial spends on compiling is cached for the next.
                cost = self._best.took + min(rounds.latest[TUNED].took, 2 * self._best.took)
                had_its_share = (
                    found.runs >= _SEARCHING_ROUNDS and clock() + cost > began + allowance
                )
                if (
                    cost > self._spare()
                    or had_its_share
                    or (found.is_settled and found.runs >= limits[0])
                ):
                    break
                yield from rounds.add(deadline)
        helps = not rounds.error and rounds.verdict.is_promising
        self._note(change, rounds, note, helps)
        self._best = rounds.latest[TUNED if helps else BASELINE]
        if helps:
            self._options, self._gain = rounds.sides[TUNED], self._gain * rounds.verdict.speedup
        elif len(together) == 1 and not rounds.error:
            self._tried_at[change.name] = self._gain

    def _vet(self, together: list[Change], rounds: _Rounds, deadline: float) -> str | None:
        """Check a change after its first trial. Return its note, or None if it is out."""
        change, fits, note = bundle(together), False, ""
        if not rounds.error:
            measures = rounds.latest[TUNED], rounds.latest[BASELINE]
            fits, note = self._bench.check(change, rounds.sides[BASELINE], *measures, deadline)
        self._tried_at.update({part.name: math.inf for part in together})
        if fits:
            return note
        self._note(change, rounds, note, helped=False)
        if not rounds.error:
            self._outcome.attempts[change.name].verdict = "rejected"
        return None

    def _note(self, change: Change, rounds: _Rounds, note: str, helped: bool) -> None:
        if (error := rounds.error) is not None:
            why = str(error) if isinstance(error, PerfnbError) else describe(error)
            self._outcome.attempts[change.name] = Attempt(change.options, "failed", why)
            return
        found, latest = rounds.verdict, rounds.latest
        is_hopeless = found.runs == 1 and found.is_settled
        warning = change.caveat if helped else change.blind_spot
        note = "; ".join(filter(None, (warning, note, "too slow to repeat" * is_hopeless)))
        start_up = max(0, latest[TUNED].start_up - latest[BASELINE].start_up)
        self._outcome.attempts[change.name] = Attempt(
            change.options, found.verdict, note, *found.row[:4], helped, start_up
        )

    def _plan(self) -> tuple[int, float]:
        """The most rounds for the confirmation, and their length."""
        left, cost, most = 0.9 * self._left(), self._round_cost(), _CONFIRMING_ROUNDS[-1]
        stretch = min(2, max(1, 3 * left / (most * cost)))
        return min(most, max(2, int(left / (cost * stretch)))), stretch

    def _confirm(self, rounds: _Rounds | None = None) -> Waiting[None]:
        (count, stretch), outcome = self._plan(), self._outcome
        rounds = self._confirmation = rounds or _Rounds(
            self._bench, outcome.baseline, self._options
        )
        outcome.winner = dict(self._options)
        for turn in range(1, count + 1):
            self._budget.say(f"confirming, round {turn}")
            yield from rounds.add(self._budget.end, stretch)
            if rounds.error is not None:
                raise rounds.error
            if rounds.verdict.is_precise:
                break

    def _confirm_untried(self, together: list[Change]) -> Waiting[None]:
        """With no time to search, test the likeliest changes at once. No trial has chosen them."""
        change, end = bundle(together), self._budget.end
        rounds = _Rounds(self._bench, self._options, {**self._options, **change.options})
        self._budget.say(f"trying {change.name}")
        yield from rounds.add(end)
        if (note := self._vet(together, rounds, end)) is None:
            return
        self._options = rounds.sides[TUNED]
        try:
            yield from self._confirm(rounds)
        finally:
            self._note(change, rounds, note, helped=rounds.verdict.is_promising)

    def _explain_the_rest(self) -> None:
        outcome, attempts, budget = self._outcome, self._outcome.attempts, self._budget
        tried = [part for name in attempts for part in name.split(" + ")]
        for title, found in self._proposals().items():
            if not isinstance(found, str):
                for change in found:
                    if change.name not in tried:
                        attempts[change.name] = Attempt(
                            change.options, "untested", _no_time(change)
                        )
            elif not any(name.partition("=")[0] == title for name in tried):
                attempts[title] = Attempt({}, "skipped", found)
        unsettled = sum(attempt.is_open for attempt in attempts.values())
        confirmation = self._confirmation.verdict if self._confirmation else None
        is_unconfirmed = confirmation is not None and not confirmation.is_proof
        outcome.spent = budget.spent
        is_cut_short = self._left() < 0.3 * self._all_time
        if is_cut_short and (unsettled or is_unconfirmed):
            rounds = 2 * _SEARCHING_ROUNDS * unsettled + 2 * _CONFIRMING_ROUNDS.start
            needed = max(2 * budget.spent, budget.spent + rounds * self._round_cost())
            outcome.needs = self._bench.how_much(needed, budget.seconds)


def _defaults(changes: list[Change]) -> list[Change]:
    """Those that `train` makes by default, each once."""
    safe = (Effect.EXACT, Effect.ROUNDING)
    return [c for c in changes if c.effect in safe and next(iter(c.options)) in DEFAULTS]


def _no_time(change: Change) -> str:
    compiles = change.options.get("kernels") or change.options.get("compile")
    return "time ran out" + "; what has been compiled is cached for next time" * bool(compiles)
