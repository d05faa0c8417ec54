"""Changes a DataLoader's workers, or puts it on a thread, in the middle of an epoch."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from perfnb.data.datasets import changed_copy, is_stream
from perfnb.data.stage import PrefetchStats, Stage
from perfnb.data.transfer import Transfer
from perfnb.memory.limits import memory
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.speedups.target import Target


class Settings(NamedTuple):
    """What decides how a loader's iterator works."""

    workers: int
    pin_memory: bool
    persistent: bool

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Settings:
        persistent = loader.persistent_workers and loader.num_workers > 0
        return cls(loader.num_workers, loader.pin_memory, persistent)


class SwitchingEpoch:
    """Takes over one pass of a DataLoader's iterator, and follows `target`'s loader settings.

    The pass's sampler is read once, in order. When the settings change, the current iterator is
    given no more indices. It hands over the batches that it has begun, and then a new iterator
    continues from the next index. So no batch is lost, repeated or reordered.

    The iterator that the user holds stays torch's own, and keeps working after the block ends.
    """

    loading = 0
    """How many batches are being fetched at this moment."""

    def __init__(
        self,
        iterator: Any,
        loader: DataLoader[Any],
        target: Target,
        start_seconds: dict[Settings, float],
        began: float,
    ) -> None:
        """`start_seconds` collects how long each kind of iterator takes to its first batch."""
        self._loader, self._target = changed_copy(loader), target
        self._start_seconds, self._seed = start_seconds, iterator._base_seed
        self._adapters, self._wanted = target.loader_adapters, target.adapted_loader(self._loader)
        self._settings, self._indices = Settings.of(self._wanted), iterator._sampler_iter
        self._is_last = is_stream(loader.dataset)  # a stream has no indices to hand over
        if not self._is_last:
            iterator._sampler_iter = self._until_switched()
        # A strong reference would keep the user's iterator, and its workers, alive after a break.
        self._own, self._own_indices = weakref.proxy(iterator), iterator._sampler_iter
        self._own_next = partial(type(iterator)._next_data, self._own)
        self._read(self._own_next, time.perf_counter() - began)
        iterator._next_data = self._next
        self.stop = weakref.finalize(iterator, self._stop_thread)

    def _read(self, next_batch: Any, creation_seconds: float) -> None:
        room = memory().available_bytes // 4
        self._stage = Stage(_Calls(next_batch), 1, room, Transfer(None), PrefetchStats())
        self._depth = 0
        self._creation_seconds: float | None = creation_seconds

    def _until_switched(self) -> Iterator[Any]:
        for index in self._indices:
            yield index
            if self._adapters is not self._target.loader_adapters:
                self._adapters = self._target.loader_adapters
                self._wanted = self._target.adapted_loader(self._loader)
                # Pinning waits for the next pass, since new workers would draw other numbers.
                if self._wanted.num_workers != self._settings.workers:
                    return
        self._is_last = True

    def _next(self) -> Any:
        if self._own._sampler_iter is not self._own_indices:  # persistent workers began a new pass
            del self._own._next_data
            return self._own_next()
        while True:
            began = time.perf_counter()
            try:
                SwitchingEpoch.loading += 1
                batch = next(self._stage)
            except StopIteration:
                if self._is_last:
                    raise
                self._continue_elsewhere()
                continue
            finally:
                SwitchingEpoch.loading -= 1
            if self._creation_seconds is not None:
                self._note_start(self._creation_seconds, time.perf_counter() - began)
            # The first batch is loaded on this thread, as it seeds the sampler.
            if (depth := int(self._target.prefetch)) != self._depth:
                self._depth = depth
                self._stage.start(depth) if depth else self._stage.stop(0)
            if isinstance(batch, _Failed):
                raise batch.errors.pop()  # a reference from this frame would form a cycle
            return batch

    def _note_start(self, creation: float, first_batch: float) -> None:
        """Persistent workers are created only once, but each epoch waits for its first batch."""
        self._creation_seconds = None
        kind = self._settings._replace(pin_memory=False)
        self._start_seconds[kind._replace(persistent=True)] = first_batch
        if not self._settings.persistent or creation > first_batch:
            self._start_seconds[kind._replace(persistent=False)] = creation + first_batch

    def _continue_elsewhere(self) -> None:
        self._settings, self._seed = Settings.of(self._wanted), (self._seed + 1024) % 2**63
        sampler = "sampler" if self._wanted.batch_sampler is None else "batch_sampler"
        rest = changed_copy(
            self._wanted,
            generator=torch.Generator().manual_seed(self._seed),  # not the user's random stream
            persistent_workers=False,
            **{sampler: self._until_switched()},
        )
        began = time.perf_counter()
        with interrupts_deferred():
            iterator = rest._get_iterator()
        self._read(iterator._next_data, time.perf_counter() - began)

    def _stop_thread(self) -> None:
        self._stage.stop(None if self._settings.persistent else 0.25)


class _Failed:
    def __init__(self, error: Exception) -> None:
        self.errors = [error]


class _Calls(Iterator[Any]):
    """Yields an error as an item, so that the pass goes on after it, as a DataLoader's does."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def __next__(self) -> Any:
        try:
            return self._call()
        except (StopIteration, ReferenceError):  # the pass has ended, or the user has dropped it
            raise
        except Exception as error:  # noqa: BLE001 - it is raised to the loop in its turn
            return _Failed(error)
