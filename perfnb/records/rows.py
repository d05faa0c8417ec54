"""A table that only grows."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]


class Rows:
    """Rows of float64 in one flat buffer: an append makes no object for the collector to walk."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._values) // len(self.columns)

    def append(self, *row: float) -> None:
        self._values.extend(row)

    def extend(self, rows: Floats) -> None:
        self._values.frombytes(
            np.ascontiguousarray(rows, np.float64).reshape(-1).view(np.uint8).data
        )

    def read(self, start: int = 0, stop: int | None = None) -> dict[str, Floats]:
        """A copy of these rows, by column."""
        width = len(self.columns)
        part = self._values[start * width : None if stop is None else stop * width]
        return dict(zip(self.columns, np.frombuffer(part).reshape(-1, width).T, strict=True))

    def pick(self, rows: Sequence[int]) -> dict[str, Floats]:
        """A copy of a few rows, by column."""
        width = len(self.columns)
        picked = np.array([self._values[row * width : (row + 1) * width] for row in rows])
        return dict(zip(self.columns, picked.reshape(-1, width).T, strict=True))

    def chunks(self, size: int = 2**15) -> Iterator[tuple[int, dict[str, Floats]]]:
        """All rows, without a copy of the whole: each chunk's first row, and its columns."""
        for start in range(0, len(self), size):
            yield start, self.read(start, start + size)
