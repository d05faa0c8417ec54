"""Loads one epoch on threads: readers, then workers that decode and crop into the batch."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from perfnb.data.images.decoder import BadImage, Decoder, Floats, Item, Labels, decoding
from perfnb.data.images.reading import Interrupted, Reader
from perfnb.data.images.stage_times import STAGES, Clock
from perfnb.data.stage import join_threads
from perfnb.memory.cache import ArrayCache

BATCHES_AHEAD = 2
IMAGES_AHEAD = 32
"""Images read ahead per worker. Reading further ahead would only use more memory."""
_JOIN_SECONDS = 0.8
_running: weakref.WeakSet[Pipeline] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Stop at exit, or Python could kill a thread that holds the lock or is inside torch."""
    for pipeline in list(_running):
        pipeline.stop()


@dataclass
class Batch:
    inputs: Tensor
    array: Floats
    labels: Labels
    missing: int
    bad: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The name and error of each bad image, by its slot in the batch."""

    def whole(self) -> tuple[tuple[Tensor, Tensor] | None, dict[str, str]]:
        """Return (inputs, labels) without the bad images, or None if all are, and the errors."""
        pair = self.inputs, torch.from_numpy(self.labels)
        if not self.bad:
            return pair, {}
        kept = [slot for slot in range(len(self.labels)) if slot not in self.bad]
        errors = dict(self.bad[slot] for slot in sorted(self.bad))
        return (pair[0][kept], pair[1][kept]) if kept else None, errors


class Budget:
    """Limits the stages' memory. Half is reserved for them in equal parts, and the rest is shared.

    An empty stage may always take one item, so an oversized image cannot cause a deadlock. Usage
    may therefore exceed the budget by one item per stage. The caller holds the lock.
    """

    def __init__(self, max_bytes: int, stages: Sequence[str]) -> None:
        self._reserved = max_bytes // (2 * len(stages))
        self._shared = max_bytes - self._reserved * len(stages)
        self.held = dict.fromkeys(stages, 0)

    def take(self, stage: str, nbytes: int) -> bool:
        """Reserve `nbytes` for `stage` if they fit, and return whether they did."""
        held, reserved = self.held, self._reserved
        wanted = held[stage] + nbytes
        if held[stage] and wanted > reserved:
            lent = sum(n - reserved for s, n in held.items() if n > reserved and s != stage)
            if wanted - reserved > self._shared - lent:
                return False
        held[stage] = wanted
        return True

    def give_back(self, stage: str, nbytes: int) -> None:
        self.held[stage] -= nbytes


class Pipeline:
    """Loads the images at `reader.positions`, which it numbers from 0.

    The read and crop stages reserve memory strictly in that order. Otherwise later images could use
    up the budget while the consumer waits for an earlier one, which is a deadlock.
    """

    def __init__(
        self,
        reader: Reader,
        decoder: Decoder,
        epoch: int,
        batch_size: int,
        workers: int,
        max_bytes: int,
        cache: ArrayCache,
    ) -> None:
        self._reader, self._decoder, self._epoch = reader, decoder, epoch
        self._batch_size, self._cache = batch_size, cache
        self._count, self._ahead = len(reader.positions), IMAGES_AHEAD * workers
        self.budget = Budget(max_bytes, STAGES)
        self._lock = threading.RLock()  # garbage collection may call `stop` under the lock
        self._to_read, self._to_work, self._to_use = (
            threading.Condition(self._lock) for _ in range(3)
        )
        self._claimed = self._admitted = self._taken = self._used = 0
        """Images claimed by readers, given memory, and taken by workers; and batches consumed."""
        self._items: dict[int, tuple[Item, int]] = {}
        self._batches: dict[int, Batch] = {}
        self._stopped = False
        self._failure: tuple[int, BaseException] | None = None
        """The earliest batch that failed, and its error."""
        self._reading = max(1, workers // 2) if reader.parallel else 1
        self.readers = [Clock("idle") for _ in range(self._reading)]
        self.workers = [Clock("idle") for _ in range(workers)]
        self._threads = [
            threading.Thread(target=self._run, args=(work, c), name=f"{name}-{n}", daemon=True)
            for name, work, clocks in (
                ("perfnb-read", self._read_one, self.readers),
                ("perfnb-decode", self._decode_one, self.workers),
            )
            for n, c in enumerate(clocks)
        ]

    def start(self) -> None:
        _running.add(self)
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop the threads; safe to repeat. One that is stuck in a read ends when it returns."""
        with self._lock:
            self._stopped = True
            self._wake_all()
        self._reader.interrupt()
        join_threads(self._threads, _JOIN_SECONDS)
        self._items, self._batches = {}, {}

    def next_batch(self) -> Batch:
        with self._lock:
            while (batch := self._batches.get(self._used)) is None or batch.missing:
                if self._failure is not None and self._failure[0] <= self._used:
                    raise self._failure[1]
                self._to_use.wait()
            del self._batches[self._used]
            self._used += 1
            self._give_back("crop", batch.array.nbytes)
        return batch

    def _run(self, step: Callable[[Clock], bool], clock: Clock) -> None:
        try:
            try:
                while step(clock):
                    pass
            finally:
                if clock in self.readers:
                    self._reader_ended()
        except Interrupted:
            pass
        except BaseException as error:  # noqa: BLE001  # it is raised on the consumer's thread
            self._fail(0, error)
        finally:
            clock.switch("idle")

    def _reader_ended(self) -> None:
        with self._lock:
            self._reading -= 1
            last = not self._reading
        if last:  # closing earlier would pull the files from under another reader
            self._reader.close()

    def _fail(self, index: int, error: BaseException) -> None:
        with self._lock:
            if self._failure is None or index // self._batch_size < self._failure[0]:
                self._failure = index // self._batch_size, error
            self._wake_all()

    def _wake_all(self) -> None:
        for condition in (self._to_read, self._to_work, self._to_use):
            condition.notify_all()

    def _wait(self, condition: threading.Condition, clock: Clock, why: str) -> None:
        if not self._stopped:
            clock.switch(why)
            condition.wait()
        if self._stopped:
            raise Interrupted

    def _give_back(self, stage: str, nbytes: int) -> None:
        self.budget.give_back(stage, nbytes)
        self._to_work.notify_all()
        # Waking a reader for every image would cost a context switch each.
        if self._admitted - self._taken <= self._ahead // 2:
            self._to_read.notify_all()

    def _read_one(self, clock: Clock) -> bool:
        with self._lock:
            index = self._claimed
            if self._stopped or index == self._count:
                return False
            self._claimed += 1
        clock.switch("read")
        position = self._reader.positions.item(index)
        try:
            size = max(1, self._reader.size(position))
        except Interrupted:
            raise
        except Exception as error:  # noqa: BLE001  # raised after the batches that came before it
            self._fail(index, error)
            return False
        with self._lock:
            while not (
                index == self._admitted
                and index < self._taken + self._ahead
                and self.budget.take("read", size)
            ):
                self._wait(self._to_read, clock, "blocked")
            self._admitted += 1
            self._to_read.notify_all()
        clock.resume("read")
        item = self._reader.item(position)
        with self._lock:
            self._items[index] = item, size
            self._to_work.notify()
        return True

    def _decode_one(self, clock: Clock) -> bool:
        with self._lock:
            while True:
                if self._stopped or self._taken == self._count:
                    return False
                number, slot = divmod(self._taken, self._batch_size)
                if number not in self._batches and not self._open_batch(number):
                    self._wait(self._to_work, clock, "blocked")
                elif self._taken not in self._items:
                    self._wait(self._to_work, clock, "starved")
                else:
                    break
            batch, (item, size) = self._batches[number], self._items.pop(self._taken)
            self._taken += 1
        nbytes, decoder = 0, self._decoder
        clock.switch("decode")
        try:
            picture, box = decoder.open(item, self._epoch)
            with self._lock:
                while not self.budget.take("decode", picture.nbytes):
                    self._wait(self._to_work, clock, "blocked")
                nbytes = picture.nbytes
            clock.resume("decode")
            pixels = decoding(item, picture.pixels)
            clock.switch("crop")
            decoder.crop(pixels, box, batch.array[slot])
            batch.labels[slot] = item.label
            del picture, pixels
        except BadImage as error:
            batch.bad[slot] = item.name, str(error)
        with self._lock:
            self.budget.give_back("decode", nbytes)
            self._give_back("read", size)
            batch.missing -= 1
            if not batch.missing:
                self._to_use.notify()
        return True

    def _open_batch(self, number: int) -> bool:
        count = min(self._batch_size, self._count - number * self._batch_size)
        shape, nbytes = (count, *self._decoder.shape), count * self._decoder.nbytes
        # Small batches need more of them, to give each worker an image.
        ahead = max(BATCHES_AHEAD, 1 + -(-len(self.workers) // self._batch_size))
        if len(self._batches) >= ahead or not self.budget.take("crop", nbytes):
            return False
        # Take only full batches from the cache, within its cap, so that it never evicts them.
        stats = self._cache.stats()
        if count == self._batch_size and stats.used_bytes + nbytes <= stats.max_bytes:
            inputs = self._cache.empty(shape, torch.float32)
        else:
            inputs = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._batches[number] = Batch(inputs, inputs.numpy(), np.empty(count, np.int64), count)
        return True
