"""Where the time of the loader's threads goes, and how that reaches the run."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence

from perfnb.recording import background

STAGES = ("read", "decode", "crop")
"""The last two take turns on the same threads, while an image is in the processor's cache."""

_evaluating: list[str] = []
"""The id of the run whose stages so far are those of a loader with `train=False`."""


class Clock:
    """One thread's seconds, by the stage that it works in or by what it waits for."""

    def __init__(self, state: str) -> None:
        self._seconds = defaultdict[str, float](float)
        self._now = state, time.perf_counter()

    def switch(self, state: str) -> None:
        (before, since), now = self._now, time.perf_counter()
        self._now = state, now
        self._seconds[before] += now - since
        if before in STAGES:
            background.worked(before, since, now)

    def resume(self, state: str) -> None:
        """After a wait that may not have been needed."""
        if self._now[0] != state:
            self.switch(state)

    def seconds(self) -> dict[str, float]:
        """From any thread."""
        found = self._seconds.copy()
        state, since = self._now
        found[state] += time.perf_counter() - since
        return found


def _summed(clocks: Sequence[Clock]) -> dict[str, float]:
    total = defaultdict[str, float](float)
    for clock in clocks:
        for state, seconds in clock.seconds().items():
            total[state] += seconds
    return total


class Meter:
    """Adds one epoch's stages to the run's. A training loader displaces an evaluating one."""

    def __init__(self, readers: Sequence[Clock], workers: Sequence[Clock], train: bool) -> None:
        self._readers, self._workers, self._train = readers, workers, train
        self._told = defaultdict[tuple[str, str], float](float)

    def _totals(self) -> dict[str, dict[str, float]]:
        read, work = _summed(self._readers), _summed(self._workers)
        blocked, starved = work["blocked"], work["starved"]
        return {
            "read": {"busy": read["read"], "blocked": read["blocked"], "starved": 0},
            "decode": {
                "busy": work["decode"],
                "blocked": blocked + work["crop"],
                "starved": starved,
            },
            "crop": {"busy": work["crop"], "blocked": blocked, "starved": starved + work["decode"]},
        }

    def report(self) -> None:
        record = background.current_record()
        if record is None:
            return
        stages, provisional = record.stages, record.id in _evaluating
        if self._train and provisional:
            stages = {}
        elif not self._train and stages and not provisional:
            return
        _evaluating[:] = [] if self._train else [record.id]
        updated = {}
        for stage, totals in self._totals().items():
            row = updated[stage] = {"threads": float(len(self._workers))}
            if stage == "read":
                row["threads"] = len(self._readers)
            for column, seconds in totals.items():
                before = stages.get(stage, {}).get(column, 0.0)
                row[column] = before + seconds - self._told[stage, column]
                self._told[stage, column] = seconds
        record.stages = updated
