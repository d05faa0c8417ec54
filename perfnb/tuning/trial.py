"""One trial of `tune`: `train`'s own loop on copies, stopped once it has run for long enough."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from perfnb.recording.recorder import Recorder
from perfnb.recording.timeline import Clock
from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.rows import Floats
from perfnb.training import session
from perfnb.training.job import Job
from perfnb.training.objective import Objective
from perfnb.trials.isolation import OutOfTime

LOSSES = 6
"""At most so many steps' losses are compared."""
_WARM_SHARE = 0.2


@dataclass(frozen=True)
class Window:
    """The least that a trial takes: steps of warm-up, and then timed steps and seconds."""

    warm_up: int
    steps: int
    seconds: float
    burst: int = 1
    """Workers deliver this many batches at a time, so the timed steps are a multiple of it."""


@dataclass(frozen=True)
class Measure:
    seconds: float
    """For each sample."""
    samples: float
    """In a step, on average."""
    shares: dict[str, float]
    """Of a step, by phase."""
    losses: list[float]
    start_up: float
    """Seconds of set-up and warm-up, beyond what those steps would take later."""
    took: float = 0.0
    """The seconds that the whole trial cost."""

    @property
    def step(self) -> float:
        return self.seconds * self.samples


class _Enough(Exception):
    pass


class _Stopwatch:
    """Stands in for a job's objective, to keep the first losses and to end the run."""

    def __init__(self, job: Job, window: Window, deadline: float, clock: Clock) -> None:
        self.ignore_index = job.objective.ignore_index
        self.losses: list[Tensor] = []
        self.first_timed: int | None = None
        self._objective, self._accumulate = job.objective, job.options.accumulate
        self._window, self._deadline, self._clock = window, deadline, clock
        self._batches = 0
        self._since = math.inf
        self._sizes: set[int] | None = set() if job.options.compile else None

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, int, None, None]:
        steps, within = divmod(self._batches, self._accumulate)
        self._batches += 1
        if (now := self._clock()) > self._deadline:
            raise OutOfTime
        if not within:
            self._between_steps(steps, now)
        loss, size, _, _ = self._objective(model, batch)
        if len(self.losses) < LOSSES * self._accumulate:
            self.losses.append(loss.detach().clone())
        if self._sizes is not None and size not in self._sizes and len(self._sizes) < 2:
            self._sizes.add(size)  # a short last batch is compiled anew, once
            self.first_timed, self._since = None, math.inf
        return loss, size, None, None  # no scores: the user's own loop may count no accuracy

    def _between_steps(self, steps: int, now: float) -> None:
        window = self._window
        if self.first_timed is not None:
            timed = steps - self.first_timed
            long_enough = timed >= window.steps and now - self._since >= window.seconds
            if long_enough and timed % window.burst == 0:
                raise _Enough
        elif steps:  # the first step may load or compile for any length of time
            self._since = min(self._since, now)
            if steps >= window.warm_up and now - self._since >= _WARM_SHARE * window.seconds:
                self.first_timed, self._since = steps, now


def measure(
    job: Job,
    window: Window,
    epoch_steps: int | None,
    deadline: float,
    diagnose: bool = False,
    clock: Clock = time.perf_counter,
) -> tuple[Measure, Record]:
    record = Record("trial")
    recorder = Recorder(record, clock)
    stopwatch = _Stopwatch(job, window, deadline, clock)
    job.objective = cast(Objective, stopwatch)
    if diagnose:
        session.describe(job, recorder)
    with recorder.running(), suppress(_Enough):
        session.run(job, recorder, diagnose)
    rows = record.steps.read()
    timed = np.arange(stopwatch.first_timed or 0, len(record.steps))
    if len(unsampled := np.setdiff1d(timed, record.sampled)):
        timed = unsampled
    found = summarize(rows, timed, epoch_steps, first_wait=rows["data"][0])
    losses = [float(loss) for loss in stopwatch.losses]
    return replace(found, losses=losses, start_up=found.start_up + record.seconds["setup"]), record


def summarize(
    rows: dict[str, Floats], timed: Any, epoch_steps: float | None, first_wait: float
) -> Measure:
    """Sum up the `timed` steps. Those before them were warm-up.

    `first_wait` is how long an epoch waits for its first batch, if no timed step shows that.
    """
    spent = {phase: float(rows[phase][timed].sum()) for phase in STEP_PHASES}
    spent["data"] = max(0, spent["data"] + _epoch_starts(rows, timed, epoch_steps, first_wait))
    total, samples = sum(spent.values()), float(rows["samples"][timed].sum()) or len(timed)
    early = rows["wall"][: timed[0]]
    return Measure(
        seconds=total / samples,
        samples=samples / len(timed),
        shares={phase: seconds / total for phase, seconds in spent.items()},
        losses=[],
        start_up=max(0, float(early.sum()) - len(early) * total / len(timed)),
    )


def _epoch_starts(
    rows: dict[str, Floats], timed: Any, epoch_steps: float | None, first_wait: float
) -> float:
    """The seconds that make the timed steps carry their due share of the starts of epochs.

    Starting workers or shuffling can outweigh many steps, and a short trial may see no start.
    """
    starts = np.diff(rows["epoch"], prepend=0)[timed] != 0
    if epoch_steps is None or starts.all():
        return 0.0
    waits = rows["data"][timed]
    extra = (waits[starts].mean() if starts.any() else first_wait) - waits[~starts].mean()
    return float(max(0, extra) * (len(timed) / epoch_steps - starts.sum()))
