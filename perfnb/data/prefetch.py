"""`perfnb.prefetch`: a background stage over any iterable."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from perfnb.data.iterables import check_source, is_one_shot, start
from perfnb.data.stage import PrefetchStats, Stage, abandon, reclaim
from perfnb.data.transfer import transfer_to
from perfnb.errors import whole_number
from perfnb.memory.streams import checked_device

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """What `prefetch` returns. It has its source's length, and can be iterated as often."""

    def __init__(
        self, source: Iterable[T], depth: int, max_bytes: int | None, device: torch.device | None
    ) -> None:
        self._source = source
        self._one_shot = is_one_shot(source)
        self._options = depth, max_bytes, transfer_to(device)
        self._stats = PrefetchStats()
        self._only_stage: Stage | None = None

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """So that `loader = prefetch(loader)` breaks no `len(loader.dataset)`."""
        if name not in ("dataset", "batch_size", "sampler", "batch_sampler"):
            raise AttributeError(f"'Prefetcher' object has no attribute {name!r}")
        return getattr(self._source, name)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        stage = self._only_stage  # what it loaded ahead of a break cannot be had again
        if stage is None:
            reclaim(self._source)
            stage = Stage(start(self._source), *self._options, self._stats)
            self._only_stage = stage if self._one_shot else None
        return self._run(stage)

    def _run(self, stage: Stage) -> Iterator[T]:
        try:
            # The first batch is loaded here, on the caller's thread: a DataLoader seeds its sampler
            # from the global generator at that moment, and its workers are forked by then.
            for item in stage:
                stage.start()
                yield item
        finally:
            abandon(self._source, stage)

    def stats(self) -> PrefetchStats:
        """`batches`, `consumer_wait`, `producer_wait` and `queue_fill`, over all passes so far."""
        return dataclasses.replace(self._stats)


def prefetch(
    iterable: Iterable[T],
    *,
    depth: int = 2,
    max_bytes: int | None = None,
    device: str | torch.device | None = None,
) -> Prefetcher[T]:
    """Load up to `depth` items of `iterable` ahead on a thread, queueing at most `max_bytes`.

    Items keep their order and types; with `device`, their tensors arrive there. If both the source
    and the loop draw from a global random generator, their draws interleave by chance.
    """
    check_source("iterable", iterable)
    if isinstance(iterable, Prefetcher) and iterable._only_stage is None:
        iterable = iterable._source  # so that `loader = prefetch(loader)` can run twice
    return Prefetcher(
        iterable,
        whole_number("depth", depth),
        None if max_bytes is None else whole_number("max_bytes", max_bytes),
        None if device is None else checked_device(device),
    )
