"""Places a run's steps in time: exactly where spans were kept, and by their lengths elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.rows import Floats
from perfnb.records.spans import OPENING, STEP_END, TRAINING

MAX_STRETCHES = 2000
_SUMMED = ("samples", "wall", *STEP_PHASES)


@dataclass(frozen=True)
class Stretch:
    """One step, or several in a row."""

    first: int
    last: int
    start: float
    end: float
    sums: dict[str, float]
    slowest: int


class Placement:
    """Times are in seconds, on the same clock as the record's spans."""

    def __init__(self, record: Record) -> None:
        own = [span[1:] for span in record.spans if span[0] == TRAINING]
        self.opening = next((seconds for name, _, seconds in own if name == OPENING), 0.0)
        """The gauges' times count from here."""
        self._steps = record.steps.read()
        self.ends = np.zeros(len(record.steps))  # when each step ended
        ends = [start for name, start, _ in own if name == STEP_END][: len(self.ends)]
        self.ends[: len(ends)] = ends
        begun = self.opening + record.seconds["setup"]
        if ends:
            begun = min((at for name, at, _ in own if name in STEP_PHASES), default=0.0)
        starts = [min([begun, *ends[:1]]), *ends]
        self.exact = [self._stretch(at, at + 1, starts[at], end) for at, end in enumerate(ends)]
        """Each starts when the step before it ends, so it includes any validation."""
        self.summed = list(self._lay_out(len(ends), starts[-1], record.gauges.read()))

    def _stretch(self, first: int, stop: int, start: float, end: float) -> Stretch:
        sums = {name: float(self._steps[name][first:stop].sum()) for name in _SUMMED}
        slowest = first + int(self._steps["wall"][first:stop].argmax())
        return Stretch(first, stop - 1, start, end, sums, slowest)

    def _lay_out(self, first: int, at: float, gauges: dict[str, Floats]) -> Iterator[Stretch]:
        """Lay the steps end to end, but never before a gauge reading that preceded them."""
        steps = len(self.ends)
        width = max(1, -((first - steps) // MAX_STRETCHES))
        for start in range(first, steps, width):
            stop = min(steps, start + width)
            # A gauge's step is 0 both before the first step and after it.
            if start > 1 and (before := int(np.searchsorted(gauges["step"], start))):
                at = max(at, self.opening + float(gauges["time"][before - 1]))
            self.ends[start:stop] = at + self._steps["wall"][start:stop].cumsum()
            yield self._stretch(start, stop, at, float(self.ends[stop - 1]))
            at = float(self.ends[stop - 1])
