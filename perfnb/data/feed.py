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
_END = object()


class Feed:
    """Loads inline, on a thread or, for "auto", as `auto.decide` says. `explain` hears why."""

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
        self._decision: Generator[bool, auto_prefetch.Timing, auto_prefetch.Choice] | None = None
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
            self._decision = auto_prefetch.decide()
            self._threaded = next(self._decision)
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
        """A thread that is only on trial does not count."""
        return isinstance(self._source, Prefetcher) or (self._threaded and self._decision is None)

    def stats(self) -> PrefetchStats:
        return self._source.stats() if isinstance(self._source, Prefetcher) else self._stats

    def epoch(self, limit: int | None = None) -> Generator[Any, None, None]:
        """At most `limit` batches. No more are loaded, so none is lost and no number is drawn."""
        reclaim(self._source)
        own = iter(self._source) if isinstance(self._source, Images) else None
        source = itertools.islice(own or start(self._source), limit)
        stage = Stage(source, self._depth, self._max_bytes, self._transfer, self._stats)
        try:
            if self._decision is not None:
                yield from self._while_deciding(stage)
                if self._decision is not None:
                    return
            # The thread starts after a batch has been loaded inline; see Prefetcher.
            for batch in stage:
                if self._threaded:
                    stage.start()
                yield batch
        finally:
            abandon(self._source, stage)
            if own and not self._threaded:  # a traceback would keep its threads alive
                own.close()

    def _while_deciding(self, stage: Stage) -> Generator[Any, None, None]:
        seen = 0
        while self._decision is not None:
            began = time.perf_counter()
            batch = next(stage, _END)
            load = time.perf_counter() - began
            if batch is _END:
                if seen < 2:  # an epoch's first batch is always inline, so a thread has no work
                    self._decision, self._threaded = None, False
                    self._explain("Inline: an epoch has only one batch.")
                return
            began = time.perf_counter()
            if self._threaded:
                stage.start()
            yield batch
            if seen:  # the first batch starts the source up, and is always inline
                self._tell(auto_prefetch.Timing(load, time.perf_counter() - began))
            if not self._threaded:
                stage.stop(wait=0)
            seen += 1

    def _tell(self, timing: auto_prefetch.Timing) -> None:
        assert self._decision is not None
        try:
            self._threaded = self._decision.send(timing)
        except StopIteration as done:
            self._decision, self._threaded = None, done.value.threaded
            self._explain(f"{'On a thread' if self._threaded else 'Inline'}: {done.value.reason}.")
