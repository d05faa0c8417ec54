"""A table that only grows."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
BLOCK_ROWS = 2**13


class Rows:
    """Rows of float64 in flat blocks, so that appending gives the garbage collector no work.

    A full block is kept by column. A column that is constant in a block takes no room.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        self._size = BLOCK_ROWS * len(self.columns)
        self._full: list[tuple[Floats, ...]] = []
        self._open = array("d")
        self._summed = 0, np.zeros(len(self.columns))

    def __len__(self) -> int:
        return len(self._full) * BLOCK_ROWS + len(self._open) // len(self.columns)

    def append(self, *row: float) -> None:
        self._open.extend(row)
        if len(self._open) == self._size:
            self._seal()

    def extend(self, rows: Floats) -> None:
        values = np.ascontiguousarray(rows, np.float64).reshape(-1)
        while len(values):
            room = self._size - len(self._open)
            self._open.frombytes(values[:room].view(np.uint8).data)
            values = values[room:]
            if len(self._open) == self._size:
                self._seal()

    def add(self, columns: Mapping[str, Floats | Sequence[float]]) -> None:
        """Append rows by column name. A new name adds a column; every gap is filled with NaN."""
        if new := [name for name in columns if name not in self.columns]:
            wider = Rows((*self.columns, *new))
            wider.add(self.read())
            vars(self).update(vars(wider))
        gaps = np.broadcast_to(np.nan, max(map(len, columns.values())))
        for start in range(0, len(gaps), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            self.extend(np.column_stack([columns.get(name, gaps)[block] for name in self.columns]))

    def _by_column(self, values: array[float]) -> Floats:
        return np.frombuffer(values).reshape(-1, len(self.columns)).T

    def _seal(self) -> None:
        block = tuple(
            np.broadcast_to(c[0], len(c)) if (c == c[0]).all() else c.copy()
            for c in self._by_column(self._open)
        )
        self._open, self._full = array("d"), [*self._full, block]  # Ctrl-C cannot split this

    def read(self, start: int = 0, stop: int | None = None) -> dict[str, Floats]:
        """Return a copy of these rows, by column."""
        width, (start, stop, _) = len(self.columns), slice(start, stop).indices(len(self))
        found, at = np.empty((width, max(0, stop - start))), start
        while at < stop:
            block, first = divmod(at, BLOCK_ROWS)
            last = min(BLOCK_ROWS, first + stop - at)
            into = found[:, at - start : at - start + last - first]
            if block < len(self._full):
                for target, column in zip(into, self._full[block], strict=True):
                    target[:] = column[first:last]
            else:
                into[:] = self._by_column(self._open[first * width : last * width])
            at += last - first
        return dict(zip(self.columns, found, strict=True))

    def pick(self, rows: Sequence[int]) -> dict[str, Floats]:
        """Return a copy of a few rows, by column."""
        width = len(self.columns)
        picked = [
            [column[at] for column in self._full[block]]
            if block < len(self._full)
            else self._open[at * width : (at + 1) * width]
            for block, at in (divmod(row, BLOCK_ROWS) for row in rows)
        ]
        return dict(zip(self.columns, np.array(picked).reshape(-1, width).T, strict=True))

    def totals(self, start: int = 0) -> dict[str, float]:
        """Return each column's sum from row `start` on. A full block is only added up once."""
        blocks, sums = self._summed
        for block in self._full[blocks:]:
            sums = sums + [column.sum() for column in block]
        self._summed = len(self._full), sums
        sums = sums + self._by_column(self._open[:]).sum(1)
        if start:
            sums -= [column.sum() for column in self.read(0, start).values()]
        return dict(zip(self.columns, sums.tolist(), strict=True))

    def chunks(self, size: int = 2**15) -> Iterator[tuple[int, dict[str, Floats]]]:
        """Yield all rows in chunks, each with the number of its first row, to save memory."""
        for start in range(0, len(self), size):
            yield start, self.read(start, start + size)
