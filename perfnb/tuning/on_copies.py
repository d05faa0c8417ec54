"""Runs `tune(model, data)`'s trials on copies of the job, and checks their losses."""

from __future__ import annotations

import math
from collections.abc import Mapping

from perfnb.analysis.compare.verdict import MOST_ROUNDS
from perfnb.speedups.base import Effect, Profile
from perfnb.speedups.target import Target
from perfnb.tuning.bench import Choice, Waiting, round_up
from perfnb.tuning.changes import Change
from perfnb.tuning.loss_check import LossCheck
from perfnb.tuning.trial import Measure
from perfnb.tuning.workbench import Workbench


class OnCopies:
    """A `Bench` whose trials never wait for a loop."""

    rounds = range(1, MOST_ROUNDS + 1)

    def __init__(self, workbench: Workbench, variables: Mapping[str, list[str]]) -> None:
        self._workbench, self._target = workbench, workbench.job.target()
        self._target.variables = variables

    def target(self) -> Target:
        return self._target

    def profile(self, options: Choice, now: Measure) -> Profile:
        bench = self._workbench
        about = bench.findings, bench.epoch_steps, bench.loading_calls_a_model
        return Profile(now.step, now.shares, options, *about, shapes_vary=bench.shapes_vary)

    def baseline(self, options: Choice, deadline: float) -> Waiting[Measure]:
        yield from ()
        guide = self._workbench.guide(options, deadline)
        found = self._workbench.first_baseline(options, guide, deadline)
        self._losses = LossCheck(self._workbench, found.losses, guide.losses)
        return found

    def measure(self, options: Choice, deadline: float, stretch: float = 1) -> Waiting[Measure]:
        yield from ()
        return self._workbench.measure(options, deadline, stretch)

    def check(
        self, change: Change, before: Choice, ours: Measure, theirs: Measure, deadline: float
    ) -> tuple[bool, str]:
        """A change whose caveat warns of other random draws is labelled, and not rejected."""
        why = self._losses.objection(change, before, ours.losses, theirs.losses, deadline)
        if why is None or change.effect is Effect.LOADING:
            return True, why or ""
        if "dropout" in change.caveat and self._losses.agrees_without_dropout(
            change, before, deadline
        ):
            return True, "without dropout, the loss is the same"
        return False, why

    def seconds_left(self, now: Measure) -> float:
        return math.inf

    def how_much(self, seconds: float, budget: float) -> str:
        return f"A budget of about {round_up(max(seconds, 1.5 * budget)):,} seconds would do."
