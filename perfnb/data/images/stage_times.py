"""Times the read, decode and crop stages of the image loader, and records them in the run."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence

from perfnb.recording.recorder import current_recorder, worked

STAGES = ("read", "decode", "crop")
"""Decode and crop alternate on the same threads, while the image is still in the CPU cache."""

_evaluating: list[str] = []
"""The id of the run, if its stage times so far come from a loader with `train=False`."""


class Clock:
    """Adds up one thread's seconds by state: a stage, or a reason for waiting."""

    def __init__(self, state: str) -> None:
        self._seconds = defaultdict[str, float](float)
        self._now = state, time.perf_counter()

    def switch(self, state: str) -> None:
        (before, since), now = self._now, time.perf_counter()
        self._now = state, now
        self._seconds[before] += now - since
        if before in STAGES:
            worked(before, since, now)

    def resume(self, state: str) -> None:
        """Return to `state` if a wait interrupted it."""
        if self._now[0] != state:
            self.switch(state)

    def add_to(self, total: dict[str, float]) -> None:
        # A copy, because the clock's own thread may add a state during the loop.
        for state, seconds in self._seconds.copy().items():
            total[state] += seconds
        state, since = self._now
        total[state] += time.perf_counter() - since


class Meter:
    """Adds an epoch's stage times to the run. Training times replace those of validation."""

    def __init__(self, readers: Sequence[Clock], workers: Sequence[Clock], train: bool) -> None:
        self._readers, self._workers, self._train = readers, workers, train
        self._told = defaultdict[tuple[str, str], float](float)

    def _totals(self) -> dict[str, dict[str, float]]:
        read, work = defaultdict[str, float](float), defaultdict[str, float](float)
        for total, clocks in (read, self._readers), (work, self._workers):
            for clock in clocks:
                clock.add_to(total)
        decode, crop, blocked, starved = (work[s] for s in ("decode", "crop", "blocked", "starved"))
        return {
            "read": {"busy": read["read"], "blocked": read["blocked"], "starved": 0},
            "decode": {"busy": decode, "blocked": blocked + crop, "starved": starved},
            "crop": {"busy": crop, "blocked": blocked, "starved": starved + decode},
        }

    def report(self) -> None:
        if (recorder := current_recorder()) is None:
            return
        record = recorder.record
        stages, provisional = record.stages, record.id in _evaluating
        if self._train and provisional:
            stages = {}
        elif not self._train and stages and not provisional:
            return
        _evaluating[:] = [] if self._train else [record.id]
        updated = {}
        for stage, totals in self._totals().items():
            threads = self._readers if stage == "read" else self._workers
            row = updated[stage] = {"threads": float(len(threads))}
            for column, seconds in totals.items():
                before = stages.get(stage, {}).get(column, 0.0)
                row[column] = before + seconds - self._told[stage, column]
                self._told[stage, column] = seconds
        recorder.set_stages(updated)
