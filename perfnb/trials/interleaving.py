"""Interleaved trials: in each round every candidate runs, in a new order, from the same state."""

from __future__ import annotations

import math
import random
import traceback
from collections.abc import Callable, Collection, Iterable

from perfnb.trials.state import State

Report = Callable[[float, str], None]
"""A callback that gets the share of the work done and the next activity, between trials."""


def describe(error: BaseException) -> str:
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    return lines[0][:300]


class Trials:
    """A trial is a function of a candidate's name that returns its seconds per unit of work.

    A candidate in `may_fail` that raises is dropped from later rounds. Other errors propagate.
    """

    def __init__(self, names: Iterable[str], state: State, may_fail: Collection[str] = ()) -> None:
        self.times: dict[str, list[float]] = {name: [] for name in names}
        """A time for each complete round; NaN once the candidate has failed."""
        self.errors: dict[str, Exception] = {}
        self._state = state
        self._may_fail = may_fail
        # Unseeded, so that the bias of one order does not repeat in every comparison.
        self._shuffler = random.Random()

    @property
    def running(self) -> list[str]:
        return [name for name in self.times if name not in self.errors]

    def warm_up(self, trial: Callable[[str], float]) -> dict[str, float]:
        """Run each candidate once, in order, and return its time without recording it."""
        return {name: self._attempt(trial, name) for name in self.running}

    def round(self, trial: Callable[[str], float], passes: int = 1) -> dict[str, float]:
        """Record each candidate's mean over `passes` trials, which spread a slow spell evenly."""
        means = dict.fromkeys(self.times, 0.0)
        for _ in range(passes):
            for name in self._shuffler.sample(self.running, len(self.running)):
                means[name] += self._attempt(trial, name) / passes
        for name, times in self.times.items():
            times.append(math.nan if name in self.errors else means[name])
        return {name: means[name] for name in self.running}

    def _attempt(self, trial: Callable[[str], float], name: str) -> float:
        try:
            return trial(name)
        except Exception as error:
            if name not in self._may_fail:
                raise
            traceback.clear_frames(error.__traceback__)  # frees its tensors, in case memory ran out
            self.errors[name] = error
            return math.nan
        finally:
            self._state.restore()
