"""Ends the user's block after a number of steps or seconds."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from perfnb.loops.observation import Observation


class LimitReached(BaseException):
    """Unwinds the user's code. It is no `Exception`, so that `except Exception` lets it pass."""


@contextmanager
def limited(observation: Observation, steps: int | None, seconds: float | None) -> Iterator[None]:
    deadline = time.perf_counter() + (seconds or math.inf)

    def check(done: int) -> None:
        if done >= (steps or math.inf) or time.perf_counter() >= deadline:
            raise LimitReached

    if steps or seconds:
        observation.progress.between_steps.insert(0, check)
    with suppress(LimitReached):
        yield
