"""Reduces a growing series to a bounded number of points, for charts.

Bucket widths are powers of two, so wide buckets are unions of narrow ones, and thinning what was
already thinned gives the same result as thinning the whole.
"""

from __future__ import annotations

import numpy as np

from perfnb.records.rows import Floats


def _width(count: int, buckets: int) -> int:
    return 1 << max(0, (count - 1) // buckets).bit_length()


class Envelope:
    """At most `limit` points of a line: the lowest and highest of each bucket, so spikes stay."""

    def __init__(self, limit: int = 1000) -> None:
        self._limit = limit
        self._count = 0
        self._points = np.empty((3, 0))  # position, x, y

    @property
    def x(self) -> Floats:
        return self._points[1]

    @property
    def y(self) -> Floats:
        return self._points[2]

    def extend(self, x: Floats, y: Floats) -> None:
        if not len(x):
            return
        positions = np.arange(self._count, self._count + len(x))
        self._count += len(x)
        points = self._points = np.hstack([self._points, [positions, x, y]])
        if points.shape[1] > self._limit:
            bucket = points[0] // _width(self._count, self._limit * 2 // 5)
            order = np.lexsort((points[2], bucket))  # NaN sorts last, so a gap is kept too
            firsts = np.flatnonzero(np.diff(bucket, prepend=-1))
            keep = [order[firsts], order[firsts - 1], np.array([0, len(order) - 1])]
            self._points = points[:, np.unique(np.concatenate(keep))]


class Sums:
    """Columns summed over at most `limit` buckets of consecutive rows."""

    def __init__(self, columns: tuple[str, ...], limit: int = 200) -> None:
        self._names = ("first", "rows", *columns)
        self._limit = limit
        self._count = 0
        self._table = np.empty((len(self._names), 0))

    def __getitem__(self, column: str) -> Floats:
        """A summed column, or each bucket's `first` row or number of `rows`."""
        return self._table[self._names.index(column)]

    def extend(self, rows: dict[str, Floats]) -> None:
        columns = [rows[name] for name in self._names[2:]]
        added = len(columns[0])
        if not added:
            return
        positions = np.arange(self._count, self._count + added)
        self._count += added
        table = np.hstack([self._table, [positions, np.ones(added), *columns]])
        bucket = table[0] // _width(self._count, self._limit)
        firsts = np.flatnonzero(np.diff(bucket, prepend=-1))
        self._table = np.add.reduceat(table, firsts, axis=1)
        self._table[0] = table[0, firsts]
