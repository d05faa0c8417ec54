"""Sets of time, with union, intersection and difference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from perfnb.records.rows import Floats


class Intervals:
    """The union of the given intervals, kept sorted and disjoint."""

    def __init__(self, starts: npt.ArrayLike = (), ends: npt.ArrayLike = ()) -> None:
        first, last = np.asarray(starts, float), np.asarray(ends, float)
        first, last = first[last > first], last[last > first]
        order = np.argsort(first, kind="stable")
        first, last = first[order], np.maximum.accumulate(last[order])
        begins = np.ones(len(first), bool)
        begins[1:] = first[1:] > last[:-1]
        self.starts: Floats = first[begins]
        self.ends: Floats = last[np.roll(begins, -1)]

    @classmethod
    def of(cls, events: npt.NDArray[Any]) -> Intervals:
        return cls(events["start"], events["end"])

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def seconds(self) -> float:
        return float((self.ends - self.starts).sum())

    def contains(self, times: Floats) -> npt.NDArray[np.bool_]:
        """An interval holds its start, but not its end."""
        started = np.searchsorted(self.starts, times, "right")
        return started > np.searchsorted(self.ends, times, "right")

    def before(self, times: npt.ArrayLike) -> Floats:
        """How many of the set's seconds lie before each time."""
        times = np.asarray(times, float)
        if not len(self):
            return np.zeros(times.shape)
        totals = np.cumsum(self.ends - self.starts)
        last = np.searchsorted(self.starts, times, "right") - 1
        return np.where(last < 0, 0, totals[last] - np.maximum(0, self.ends[last] - times))

    def within(self, starts: npt.ArrayLike, ends: npt.ArrayLike) -> Floats:
        """How many of the set's seconds lie between each start and its end."""
        return np.maximum(0, self.before(ends) - self.before(starts))

    def after(self, seconds: npt.ArrayLike) -> Floats:
        """The time by which the set has lasted so many seconds. The inverse of `before`."""
        totals = np.cumsum(self.ends - self.starts)
        at = np.minimum(np.searchsorted(totals, seconds), len(self) - 1)
        return self.ends[at] - np.maximum(0, totals[at] - np.asarray(seconds))

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __and__(self, other: Intervals) -> Intervals:
        return self._combined(other, lambda mine, theirs: mine & theirs)

    def __sub__(self, other: Intervals) -> Intervals:
        return self._combined(other, lambda mine, theirs: mine & ~theirs)

    def _combined(self, other: Intervals, keep: Callable[[Any, Any], Any]) -> Intervals:
        if not (len(self) and len(other)):
            return self if keep(np.True_, np.False_) else Intervals()
        edges = np.concatenate([self.starts, self.ends, other.starts, other.ends])
        edges.sort(kind="stable")  # this merges the four sorted runs
        kept = keep(self.contains(edges[:-1]), other.contains(edges[:-1]))
        return Intervals(edges[:-1][kept], edges[1:][kept])
