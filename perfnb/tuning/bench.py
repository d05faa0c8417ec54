"""What the search needs from whatever runs its trials: copies of a job, or the user's live loop."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from typing import Any, Protocol, TypeVar

from perfnb.speedups.base import Profile
from perfnb.speedups.target import Target
from perfnb.tuning.changes import Change
from perfnb.tuning.trial import Measure

T = TypeVar("T")
Choice = Mapping[str, Any]
"""Values of speed-ups, by name."""
Waiting = Generator[int, None, T]
"""Work that may have to wait for the user's loop. It yields the number of steps to wait for."""


class Bench(Protocol):
    rounds: range
    """How many rounds one change may get, at least and at most."""

    def target(self) -> Target: ...

    def profile(self, options: Choice, now: Measure) -> Profile: ...

    def baseline(self, options: Choice, deadline: float) -> Waiting[Measure]: ...

    def measure(self, options: Choice, deadline: float, stretch: float = 1) -> Waiting[Measure]:
        """Time one trial, `stretch` times the usual length. It may raise `OutOfTime`."""

    def check(
        self, change: Change, before: Choice, ours: Measure, theirs: Measure, deadline: float
    ) -> tuple[bool, str]:
        """Whether the change computes what the job did without it, and a note on that."""

    def seconds_left(self, now: Measure) -> float:
        """How long the job can go on at this speed, apart from any budget."""

    def how_much(self, seconds: float, budget: float) -> str:
        """A sentence that says what would give the search this many seconds."""


def round_up(value: float) -> int:
    """To two figures, for advice that is only an estimate."""
    unit = 10 ** max(0, math.floor(math.log10(max(value, 1))) - 1)
    return int(math.ceil(value / unit) * unit)
