"""Runs `autotune`'s trials inside the user's own loop. A trial is a block of its real steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.utils.data import DataLoader

from perfnb.data.iterables import length
from perfnb.loops.interception import Interceptor
from perfnb.loops.loader_switching import Settings
from perfnb.loops.observation import Observation
from perfnb.options import OFF
from perfnb.records.record import Record
from perfnb.speedups.base import NEGLIGIBLE, Profile
from perfnb.speedups.target import Target
from perfnb.trials.isolation import OutOfTime
from perfnb.tuning.bench import Choice, Waiting, round_up
from perfnb.tuning.changes import Change
from perfnb.tuning.trial import Measure, summarize

_BLOCK_SECONDS = 0.06
"""Many short blocks cancel drift better than a few long ones, and fit into a short run."""
_LEAST_STEPS = 2
_MOST_START_UP = 0.5
"""More of a block's start-up than this, as when kernels compile, is not charged to the budget."""
_STEPS_FOR_A_SEARCH = 150


def switched_on(options: Choice) -> Choice:
    return {name: value for name, value in options.items() if value is not OFF[name]}


class InLoop:
    """A `Bench`. It reads each block's times from the run's own record of steps.

    So validation and perfnb's own work are left out, and on a GPU the times are the device's.
    """

    rounds = range(2, 13)

    def __init__(
        self,
        record: Record,
        observation: Observation,
        interceptor: Interceptor,
        steps: int | None,
        seconds_to_go: Callable[[], float],
    ) -> None:
        """`steps` and `seconds_to_go` are the user's limits on the run."""
        self.has_ended = False
        self._record, self._observation, self._interceptor = record, observation, interceptor
        self._limit, self._seconds_to_go = steps, seconds_to_go
        interceptor.survey.is_open = True
        self._spent = 0.0
        self._latest: dict[str, Measure] = {}
        """By the `repr` of each set-up that has run."""
        self._last: Measure | None = None

    def clock(self) -> float:
        """The seconds that the blocks have taken."""
        return self._spent

    def target(self) -> Target:
        return self._observation.job.target()

    def profile(self, options: Choice, now: Measure) -> Profile:
        steps, survey = self._epoch_steps(now.samples), self._interceptor.survey
        return Profile(
            now.step,
            now.shares,
            options,
            epoch_steps=None if steps is None else math.ceil(steps),
            loading_calls_a_model=self._interceptor.loading_calls_a_model,
            own_threads=self._own_threads,
            has_autocast=survey.has_autocast,
            shapes_vary=survey.shapes_vary,
            pixels=survey.pixels,
        )

    def baseline(self, options: Choice, deadline: float) -> Waiting[Measure]:
        self._own_threads = torch.get_num_threads()
        first = yield from self._block(options, 1, _LEAST_STEPS)
        self._interceptor.survey.is_open = False
        if first.step * _LEAST_STEPS >= _BLOCK_SECONDS:
            return first
        return (yield from self.measure(options, deadline))

    def measure(self, options: Choice, deadline: float, stretch: float = 1) -> Waiting[Measure]:
        assert self._last is not None
        if self._spent > deadline:
            raise OutOfTime
        known = self._latest.get(repr(switched_on(options)))
        step = (known or self._last).step
        timed = max(_LEAST_STEPS, math.ceil(stretch * _BLOCK_SECONDS / step))
        before, after = self._interceptor.chosen, switched_on(options)
        # Workers deliver batches in bursts, and a block must not live on a queue that was full.
        workers = max(1, self._workers(after))
        ahead = sum(
            2 * self._workers(side) + int(side.get("prefetch", 0)) for side in (before, after)
        )
        is_loading_alike = all(before.get(k) == after.get(k) for k in ("workers", "prefetch"))
        if is_loading_alike and self._last.shares["data"] < NEGLIGIBLE:
            ahead, workers = 0, 1
        timed = workers * math.ceil(max(timed, ahead) / workers)
        warm_up = 1 + (known is None)
        if after.get("cache") and not before.get("cache"):  # a retained heap grows for a while
            warm_up += 1 if step > _BLOCK_SECONDS else 2
        warm_up = 0 if before == after else warm_up + ahead
        return (yield from self._block(options, warm_up, timed))

    def _block(self, options: Choice, warm_up: int, timed: int) -> Waiting[Measure]:
        if self.has_ended:
            raise OutOfTime
        self._interceptor.switch(switched_on(options))
        yield warm_up + timed
        self._observation.flush()
        steps = self._record.steps
        rows = steps.read(max(0, len(steps) - warm_up - timed - 1))
        if len(rows["wall"]) <= timed:
            raise OutOfTime
        chosen = np.arange(len(rows["wall"]) - timed, len(rows["wall"]))
        epoch_steps = self._epoch_steps(float(rows["samples"][chosen].mean()))
        found = summarize(rows, chosen, epoch_steps, self._first_wait())
        wall, steady = float(rows["wall"][-warm_up - timed :].sum()), (warm_up + timed) * found.step
        took = min(wall, steady + _MOST_START_UP)
        self._spent += took
        # A block without warm-up is cheaper than the next will be.
        found = replace(
            found, took=max(took, (timed + 2) * found.step), start_up=max(0, wall - steady)
        )
        self._last = self._latest[repr(switched_on(options))] = found
        return found

    def _loader(self) -> DataLoader[object] | None:
        loaders = self.target().loaders
        return loaders[0] if loaders and isinstance(loaders[0], DataLoader) else None

    def _workers(self, options: Choice) -> int:
        return int(options.get("workers", getattr(self._loader(), "num_workers", 0)))

    def _epoch_steps(self, samples_per_step: float) -> float | None:
        if (loader := self._loader()) is None or not (batches := length(loader)):
            return None
        size = getattr(loader.batch_sampler, "batch_size", None)
        return batches / max(1, round(samples_per_step / size) if size else 1)

    def _first_wait(self) -> float:
        if (loader := self._loader()) is None:
            return 0.0
        settings = Settings.of(self._interceptor.target.adapted_loader(loader))
        settings = settings._replace(pin_memory=False)
        return self._interceptor.start_seconds.get(settings, 0.0) if settings.workers else 0.0

    def check(
        self, change: Change, before: Choice, ours: Measure, theirs: Measure, deadline: float
    ) -> tuple[bool, str]:
        """No step runs twice, so there are no losses to compare. The effect is the guarantee."""
        return True, ""

    def seconds_left(self, now: Measure) -> float:
        total = min(self._limit or math.inf, self._record.planned_steps or math.inf)
        steps = total - self._observation.progress.steps
        return 0.0 if self.has_ended else min(steps * now.step, self._seconds_to_go())

    def how_much(self, seconds: float, budget: float) -> str:
        done = self._observation.progress.steps
        if not done:
            return "No training step was seen. Without a torch optimizer, call perfnb.mark_step()."
        if self._last is None:
            return f"A run of about {_STEPS_FOR_A_SEARCH} steps would do."
        if (left := self.seconds_left(self._last)) > seconds - self._spent:
            return f"A budget of about {round_up(max(seconds, 1.5 * budget)):,} seconds would do."
        steps = max(2 * (done + left / self._last.step), done * seconds / self._spent)
        more = f", with a budget of {round_up(seconds):,} seconds," * (seconds > budget)
        return f"A run of about {round_up(steps):,} steps{more} would do."
