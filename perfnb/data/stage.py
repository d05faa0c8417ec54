"""One iterator, read either inline or by a thread that runs ahead."""

from __future__ import annotations

import contextvars
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from perfnb.data.transfer import Transfer
from perfnb.data.trees import size_in_bytes
from perfnb.recording.recorder import worked
from perfnb.recording.roles import Role, role

_GRACE_SECONDS = 0.25


@dataclass
class PrefetchStats:
    batches: int = 0
    consumer_wait: float = 0.0
    """Seconds that the loop waited for a batch."""
    producer_wait: float = 0.0
    """Seconds that the thread waited for room in the queue."""
    queued_batches: int = 0
    _fill: float = 0.0

    @property
    def queue_fill(self) -> float:
        """The mean share of the queue that was ready when the loop asked: 0 starved, 1 full."""
        return self._fill / self.queued_batches if self.queued_batches else math.nan


def _thread_modes() -> list[Any]:
    """Return contexts that give another thread this one's grad, device and autocast modes."""
    modes: list[Any] = [torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()]
    if (device := torch.get_default_device()).type != "cpu":
        modes.append(device)
    casts = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return modes + [torch.autocast(kind, torch.get_autocast_dtype(kind)) for kind in casts]


def join_threads(threads: Sequence[threading.Thread], seconds: float | None) -> bool:
    """Wait up to `seconds` in all, or for ever with None. Return whether every thread has ended."""
    deadline = time.monotonic() + (seconds or 0)
    for thread in threads:
        # The garbage collector may close a loader on its own thread, which cannot join itself.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(seconds and max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


class Stage(Iterator[Any]):
    """Yields its source's items in order, across any number of `start` and `stop` calls.

    The thread loads at most `depth` items and `max_bytes` ahead, but always at least one item. An
    error from the source is raised after the items that came before it.
    """

    def __init__(
        self,
        source: Iterator[Any],
        depth: int,
        max_bytes: int | None,
        transfer: Transfer,
        stats: PrefetchStats,
    ) -> None:
        self._source = source
        self._depth = depth
        self._max_bytes = max_bytes
        self._transfer = transfer
        self._stats = stats
        self._changed = threading.Condition()
        self._queue: deque[tuple[Any, int]] = deque()
        self._queued_bytes = 0
        self._end: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._producing = self._stopping = self._blocked = False

    def __next__(self) -> Any:
        began = time.perf_counter()
        try:
            # Test `_producing` first. Otherwise the thread could queue its last item and end
            # between the tests, and the loop would skip that item.
            if self._producing or self._queue or self._end is not None:
                sent = self._dequeue()
            else:
                sent = self._transfer.send(next(self._source))
        finally:
            self._stats.consumer_wait += time.perf_counter() - began
        self._stats.batches += 1
        return self._transfer.receive(sent)

    @role(Role.THREAD_WAIT)
    def _dequeue(self) -> Any:
        with self._changed:
            by_bytes = self._queued_bytes / self._max_bytes if self._max_bytes else 0
            fill = 1 if self._blocked else min(1, max(len(self._queue) / self._depth, by_bytes))
            while self._producing and not self._queue:
                self._changed.wait(0.5)  # with a limit, or Windows would not deliver Ctrl-C
            if self._queue:
                sent, size = self._queue.popleft()
                self._queued_bytes -= size
                self._stats.queued_batches += 1
                self._stats._fill += fill
                self._blocked = False
                self._changed.notify_all()
                return sent
        if self._end is not None:
            end, self._end, self._source = self._end, None, iter(())
            raise end
        return self._transfer.send(next(self._source))

    def start(self, depth: int | None = None) -> None:
        """Load ahead on a thread. Safe to repeat."""
        with self._changed:
            self._stopping, self._depth = False, depth or self._depth
            if self._producing or self._end is not None:
                return
            self._producing = True
        # A daemon, so that a source that is blocked for good cannot keep the process from exiting.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._produce, _thread_modes()),
            name="perfnb-prefetch",
            daemon=True,
        )
        self._thread.start()

    def stop(self, wait: float | None = _GRACE_SECONDS) -> bool:
        """Ask the thread to end after the item that it is loading. Return whether it has ended."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        return self._thread is None or join_threads([self._thread], wait)

    def _produce(self, modes: list[Any]) -> None:
        try:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                while self._wait_for_turn():
                    self._enqueue(*self._load())
        except BaseException as end:  # noqa: BLE001 - the consumer raises it, StopIteration too
            with self._changed:
                self._end, self._producing = end, False
                self._changed.notify_all()

    def _wait_for_turn(self) -> bool:
        with self._changed:
            self._wait_for_room(0)
            # Under the lock, or `start` could see a thread that is about to end, and start none.
            self._producing = not self._stopping
            self._changed.notify_all()
            return self._producing

    def _load(self) -> tuple[Any, int]:
        began, item = time.perf_counter(), next(self._source)
        size = 0 if self._max_bytes is None else size_in_bytes(item)
        sent = self._transfer.send(item)
        worked("load", began, time.perf_counter())
        return sent, size

    def _enqueue(self, sent: Any, size: int) -> None:
        with self._changed:
            self._wait_for_room(size)
            self._queue.append((sent, size))
            self._queued_bytes += size
            self._changed.notify_all()

    def _wait_for_room(self, size: int) -> None:
        limit = math.inf if self._max_bytes is None else self._max_bytes
        while self._queue and not self._stopping:
            if len(self._queue) < self._depth and self._queued_bytes + max(size, 1) <= limit:
                return
            began, self._blocked = time.perf_counter(), True
            self._changed.wait()
            self._blocked = False
            self._stats.producer_wait += time.perf_counter() - began


_abandoned: list[tuple[Any, Stage]] = []


def abandon(source: Any, stage: Stage) -> None:
    """Stop `stage`. If its thread is stuck inside `source`, the next reader will wait for it."""
    if not stage.stop():
        _abandoned.append((source, stage))


def reclaim(source: Any) -> None:
    """Wait for earlier passes' threads to leave `source`, so that two never read it at once."""
    for entry in list(_abandoned):
        held, stage = entry
        # Ctrl-C kills persistent workers. Their loader raises only once, on the abandoned thread,
        # and would hang on the next pass, so it is made to start new ones.
        persistent = getattr(held, "persistent_workers", False)
        if stage.stop(wait=None if held is source else 0) and (held is source or not persistent):
            _abandoned[:] = [other for other in _abandoned if other is not entry]
            if persistent and isinstance(stage._end, RuntimeError):
                held._iterator = None
