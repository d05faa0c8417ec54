"""Brings one source's batches to the training loop, epoch after epoch."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

from perfnb.data import auto_prefetch
from perfnb.data.images.loader import Images
from perfnb.data.iterables import start
from perfnb.data.prefetch import Prefetcher
from perfnb.data.stage import PrefetchStats, Stage, abandon, reclaim
from perfnb.data.transfer import Transfer
from perfnb.memory.limits import memory

_AUTO_DEPTH = 2


class Feed:
    """Loads inline or on a thread, as `prefetch` says, and calls `explain` with the reason."""

    def __init__(
        self,
        source: Iterable[Any],
        prefetch: str | bool | int,
        transfer: Transfer,
        explain: Callable[[str], None] = lambda reason: None,
    ) -> None:
        self._source = source
        self._transfer = transfer
        self._explain = explain
        self._stats = PrefetchStats()
        self._depth = prefetch if type(prefetch) is int else _AUTO_DEPTH
        self._max_bytes = memory().available_bytes // 4
        self._threaded = False
        self._deciding = False
        self._timings: list[auto_prefetch.Timing] = []
        loads_ahead = getattr(source, "loads_ahead", None) is True
        if isinstance(source, Prefetcher):
            explain("The data has its own prefetch stage, whose waits are reported.")
        elif prefetch == "auto" and loads_ahead:
            explain("The images are loaded ahead by stages of their own.")
        elif prefetch == "auto" and not auto_prefetch.is_safe_on_a_thread(source):
            explain(
                "Inline, since a thread could change what your own loading gives. --prefetch 2 "
                "uses one, which is safe if loading shares no state or generator with the step."
            )
        elif prefetch == "auto":
            self._deciding = True
            explain("Inline, for want of enough batches to judge a thread by.")
        elif prefetch:
            self._threaded = True
            explain(f"On a thread, up to {self._depth} batches ahead, as asked.")
        elif loads_ahead:
            explain("Off, but the images are loaded ahead by stages of their own.")
        else:
            explain("Off.")

    @property
    def has_queue(self) -> bool:
        """Whether batches are loaded ahead. A thread that is still being tried does not count."""
        return isinstance(self._source, Prefetcher) or (self._threaded and not self._deciding)

    def stats(self) -> PrefetchStats:
        return self._source.stats() if isinstance(self._source, Prefetcher) else self._stats

    def epoch(self, limit: int | None = None) -> Generator[Any, None, None]:
        """Yield at most `limit` batches. Loading more would lose them, and use random numbers."""
        reclaim(self._source)
        own = iter(self._source) if isinstance(self._source, Images) else None
        source = itertools.islice(own or start(self._source), limit)
        stage = Stage(source, self._depth, self._max_bytes, self._transfer, self._stats)
        try:
            seen, began = 0, time.perf_counter()
            for batch in stage:
                loaded = time.perf_counter()
                if self._threaded:  # only after a batch has been loaded inline; see Prefetcher
                    stage.start()
                yield batch
                if self._deciding and seen:  # the first batch also starts the source up
                    self._decide(auto_prefetch.Timing(loaded - began, time.perf_counter() - loaded))
                    if not self._threaded:
                        stage.stop(wait=0)
                seen, began = seen + 1, time.perf_counter()
            if self._deciding and seen < 2:  # the first is always inline, so a thread has no work
                self._deciding = self._threaded = False
                self._explain("Inline: an epoch has only one batch.")
        finally:
            abandon(self._source, stage)
            if own and not self._threaded:  # a traceback would keep its threads alive
                own.close()

    def _decide(self, timing: auto_prefetch.Timing) -> None:
        self._timings.append(timing)
        self._threaded, reason = auto_prefetch.decide(self._timings)
        if reason:
            self._deciding = False
            self._explain(f"{'On a thread' if self._threaded else 'Inline'}: {reason}.")
