"""A pass over a loader, and what its passes leave behind."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field

from torch import Tensor

Pair = tuple[Tensor, Tensor]


@dataclass
class Progress:
    """What changes as a loader is used. Copies that only load in another way share it."""

    epoch: int = 0
    drawn_seed: int | None = None
    skipped: dict[str, str] = field(default_factory=dict)


class Epoch:
    """One pass. Its threads end with its last batch, on `close`, or when it is dropped."""

    def __init__(self, batches: Generator[Pair, None, None]) -> None:
        self._batches = batches

    def __iter__(self) -> Epoch:
        return self

    def __next__(self) -> Pair:
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()
