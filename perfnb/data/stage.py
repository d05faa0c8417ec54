"""One iterator, read either inline or by a thread that runs ahead."""

from __future__ import annotations

import contextvars
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from perfnb.data.transfer import Transfer
from perfnb.data.trees import size_in_bytes
from perfnb.recording.background import worked

_GRACE_SECONDS = 0.25


@dataclass
class PrefetchStats:
    batches: int = 0
    consumer_wait: float = 0.0
    """Seconds that the loop waited for a batch."""
    producer_wait: float = 0.0
    """Seconds that the thread waited for room in the queue."""
    queued_batches: int = 0
    """How many of the batches came through the queue."""
    _fill: float = 0.0

    @property
    def queue_fill(self) -> float:
        """The mean share of the queue that was ready when the loop asked: 0 starved, 1 full."""
        return self._fill / self.queued_batches if self.queued_batches else math.nan


def _thread_modes() -> Callable[[ExitStack], None]:
    """Torch keeps these per thread. The result sets them up on another as they are on this one."""
    grad, device = torch.is_grad_enabled(), torch.get_default_device()
    casts = {
        d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
    }

    def enter(stack: ExitStack) -> None:
        torch.set_grad_enabled(grad)
        if device.type != "cpu":
            stack.enter_context(device)
        for kind, dtype in casts.items():
            stack.enter_context(torch.autocast(kind, dtype))

    return enter


class Stage:
    """Yields its source's items in order, across any number of `start` and `stop` calls.

    With the thread on, at most `depth` items are loaded ahead, and those queued hold at most
    `max_bytes`, except that one item is always let in. The source's error is raised in its turn.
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

    def __iter__(self) -> Stage:
        return self

    def __next__(self) -> Any:
        began = time.perf_counter()
        try:
            # Read in this order: the thread queues its last item before it says it has ended.
            if self._producing or self._queue or self._end is not None:
                sent = self._dequeue()
            else:
                sent = self._transfer.send(next(self._source))
        finally:
            self._stats.consumer_wait += time.perf_counter() - began
        self._stats.batches += 1
        return self._transfer.receive(sent)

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

    def start(self) -> None:
        """Load ahead on a thread. Safe to repeat."""
        with self._changed:
            self._stopping = False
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
        """Let the thread end after its current call of the source; say whether it has ended."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        thread = self._thread
        if thread is None or not thread.is_alive():
            return True
        if thread is not threading.current_thread():  # the collector can close a loop anywhere
            thread.join(wait)
        return not thread.is_alive()

    def _produce(self, modes: Callable[[ExitStack], None]) -> None:
        try:
            with ExitStack() as stack:
                modes(stack)
                while self._wait_for_turn():
                    self._enqueue(*self._load())
        except BaseException as end:  # noqa: BLE001 - the consumer raises it, StopIteration too
            with self._changed:
                self._end, self._producing = end, False
                self._changed.notify_all()

    def _wait_for_turn(self) -> bool:
        with self._changed:
            self._wait_for_room(0)
            # Decided under the lock, so that `start` either calls the stop off or sees it done.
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
    """Before a new pass: wait until no thread of an earlier one is inside `source`."""
    for entry in list(_abandoned):
        held, stage = entry
        # Ctrl-C kills persistent workers. Their loader says so once, to the abandoned thread, and
        # hangs the next time, so that error has to be passed on.
        persistent = getattr(held, "persistent_workers", False)
        if stage.stop(wait=None if held is source else 0) and (held is source or not persistent):
            _abandoned[:] = [other for other in _abandoned if other is not entry]
            if persistent and isinstance(stage._end, RuntimeError):
                raise stage._end
