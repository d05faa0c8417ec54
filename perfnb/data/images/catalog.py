"""The index of a split (where its samples are, and their labels), and each epoch's order."""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt

from perfnb.errors import PerfnbError

Numbers = npt.NDArray[np.int64]
Stamp = tuple[int, int] | None

MAX_CLASSES = 1_000_000
MIXED_WINDOW = 2048
"""The shuffle buffer, in images, for streams whose classes are already mixed."""
SORTED_WINDOW_BYTES = 1 << 30
"""The shuffle buffer, in bytes, for streams that are sorted by class."""
UNLABELLED = -1
_STRETCHES = 64


class Files(Protocol):
    """Random access to samples. `size` and `read` raise OSError for an unreadable one."""

    def size(self, row: int) -> int: ...
    def read(self, row: int) -> bytes: ...
    def name(self, row: int) -> str: ...
    def fingerprint(self) -> npt.NDArray[Any]: ...


@runtime_checkable
class Streams(Protocol):
    """Sequential access to samples, in pieces such as row groups or compressed tars."""

    @property
    def starts(self) -> Numbers:
        """The first row of each piece, and then the number of rows."""

    @property
    def nbytes(self) -> int: ...
    def stream(self, piece: int) -> Generator[tuple[str, bytes], None, None]: ...
    def fingerprint(self) -> npt.NDArray[Any]: ...


@dataclass(frozen=True)
class Catalog:
    store: Files | Streams
    labels: Numbers
    """One label for each row of the store, also outside this split."""
    classes: list[str]
    rows: Numbers
    """The store's rows that belong to this split, in ascending order."""
    has_text_labels: bool = False
    """Whether the class names were collected from free-text labels."""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """Each shard's size and modification time when its labels were read."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Numbers) -> Catalog:
        return replace(self, rows=self.rows[np.sort(which)])

    def overlaps(self, other: Catalog) -> bool:
        """Whether both have the same rows or shards, or start with the same file."""
        if self.store is other.store:
            return bool(np.isin(self.rows, other.rows).any())
        return not self._sources().isdisjoint(other._sources())

    def _sources(self) -> set[str]:
        paths = list(self.stamps)
        if not paths and not isinstance(self.store, Streams):
            paths = [self.store.name(self.rows.item(0))]
        return set(map(os.path.realpath, paths))

    def check_unchanged(self) -> None:
        """Refuse a rewritten shard, whose labels would be stale. A deleted one fails on reading."""
        for path, before in self.stamps.items():
            if stamp(path) not in (before, None):
                raise PerfnbError(f"{path} has changed since it was opened; load it again.")

    def order(self, seed: int | None, epoch: int) -> Order:
        """Return the epoch's shuffled order, or the stored order if `seed` is None."""
        if seed is None:
            return Order(self.rows, self.rows, 1)
        generator = np.random.default_rng([seed, epoch])
        if not isinstance(self.store, Streams):
            return Order(generator.permutation(self.rows), self.rows, len(self))
        pieces = np.split(self.rows, np.searchsorted(self.rows, self.store.starts[1:-1]))
        stored = np.concatenate([pieces[at] for at in generator.permutation(len(pieces))])
        most = MIXED_WINDOW
        if not self._is_mixed():
            most = max(most, SORTED_WINDOW_BYTES * len(self.labels) // self.store.nbytes)
        window = math.ceil(len(self) / math.ceil(len(self) / most))  # to make the windows equal
        parts = (stored[at : at + window] for at in range(0, len(self), window))
        return Order(np.concatenate(list(map(generator.permutation, parts))), stored, window)

    def _is_mixed(self) -> bool:
        """Whether the stored order already mixes the classes about as well as a shuffle would."""
        labels = self.labels[self.rows]
        by_chance = np.square(np.bincount(labels) / len(labels)).sum()
        near = np.mean(labels[1:] == labels[:-1]) if len(labels) > 1 else 0
        # Shards that are each shuffled may still each hold a few of many classes.
        stretches = np.array_split(labels, max(1, len(labels) // MIXED_WINDOW))
        within = np.mean([_alike(s) for s in stretches[:: math.ceil(len(stretches) / _STRETCHES)]])
        return bool(near - by_chance <= 0.1 * (1 - by_chance) and within <= 1.25 * by_chance)


def _alike(labels: Numbers) -> float:
    """Return the probability that two of these samples have the same class."""
    counts = np.unique(labels, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / max(1, len(labels) * (len(labels) - 1)))


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


@dataclass(frozen=True)
class Order:
    rows: Numbers
    stored: Numbers
    """`rows` in streaming order. The two differ only within each `window` of rows."""
    window: int


def catalog(
    where: str, store: Files | Streams, labels: Sequence[Any], names: list[str] | None = None
) -> Catalog:
    """Build a catalog from numbers or text. None, "", "-1" and negative numbers mean no label."""
    labels = [None if _is_missing(label) else label for label in labels]
    if is_text := any(isinstance(label, str) for label in labels):
        names = sorted({str(label) for label in labels if label is not None})
        number = {name: at for at, name in enumerate(names)}
        labels = [None if label is None else number[str(label)] for label in labels]
    highest = max((label for label in labels if label is not None), default=UNLABELLED)
    if highest >= (len(names) if names else MAX_CLASSES):
        raise PerfnbError(
            f"{where} has the label {highest:,}, and there can be only "
            f"{len(names) if names else MAX_CLASSES:,} classes; number them from 0."
        )
    numbers = np.array([UNLABELLED if n is None else n for n in labels], np.int64)
    classes = names or [str(n) for n in range(highest + 1)]
    return Catalog(store, numbers, classes, np.flatnonzero(numbers != UNLABELLED), is_text)


def _is_missing(label: Any) -> bool:
    return label in ("", "-1") if isinstance(label, str) else label is None or label < 0
