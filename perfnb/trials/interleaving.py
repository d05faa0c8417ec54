"""Interleaved trials: in each round every candidate runs, in a new order, from the same state."""

from __future__ import annotations

import math
import random
import traceback
from collections.abc import Callable, Collection, Iterable

from perfnb.trials.state import State

Report = Callable[[float, str], None]
"""Is told, between trials, the share of the work that is done and what comes next."""


def describe(error: BaseException) -> str:
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    return lines[0][:300]


class Trials:
    """A trial is a function of a candidate's name that returns its seconds per unit of work.

    One of `may_fail` that raises is out of the rounds that follow. Any other error ends them all.
    """

    def __init__(self, names: Iterable[str], state: State, may_fail: Collection[str] = ()) -> None:
        self.times: dict[str, list[float]] = {name: [] for name in names}
        """A time for each complete round; NaN once the candidate has failed."""
        self.errors: dict[str, Exception] = {}
        self._state = state
        self._may_fail = may_fail
        # Unseeded, so that whatever an order favours does not recur in every comparison.
        self._shuffler = random.Random()

    @property
    def running(self) -> list[str]:
        return [name for name in self.times if name not in self.errors]

    def warm_up(self, trial: Callable[[str], float]) -> dict[str, float]:
        """Once each, in the order given. These times are returned and not kept."""
        return {name: self._attempt(trial, name) for name in self.running}

    def round(self, trial: Callable[[str], float], passes: int = 1) -> dict[str, float]:
        """Each candidate's mean over `passes` trials. Many short ones share a slow spell evenly."""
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
            traceback.clear_frames(error.__traceback__)  # after running out of memory, above all
            self.errors[name] = error
            return math.nan
        finally:
            self._state.restore()
