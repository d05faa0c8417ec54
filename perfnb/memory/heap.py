"""Keep freed memory in the process, so that torch's next CPU tensor does not fault it in again.

glibc returns each large block to the system when it is freed, so a training step pays a page fault
for every 4 KiB of its activations. This module decides when to prevent that; `glibc` knows how.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from perfnb.memory.glibc import Glibc, glibc
from perfnb.memory.limits import memory
from perfnb.recording.interrupts import interrupts_deferred

_POOL_BYTES = 4 * 2**30
"""The most address space that is reserved for a job. It takes no memory until it is used."""
_RESERVE = 0.1
"""Retention ends when less than this share of the memory limit is left."""
_POLL_SECONDS = 0.2
_BURST_FAULTS, _BURSTS = 5000, 5
"""Other threads need retention after `_BURSTS` polls with this many new page faults."""


def _pool_bytes() -> int:
    process, most = psutil.Process(), min(_POOL_BYTES, memory().available_bytes)
    for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            most = min(most, (limit - process.memory_info().vms) // 2)
    return most


class _Demand:
    """Tells when a job outgrows the pool, which is finite and serves only the main thread."""

    def __init__(self, pool_bytes: int) -> None:
        self._process = psutil.Process()
        self._most_resident = self._process.memory_info().rss + pool_bytes * 3 // 4
        self._faults, self._bursts = _faults_of_other_threads(), 0

    def exceeds_pool(self) -> bool:
        before, self._faults = self._faults, _faults_of_other_threads()
        new = sum(count - before.get(thread, 0) for thread, count in self._faults.items())
        self._bursts += new > _BURST_FAULTS
        return self._bursts >= _BURSTS or self._process.memory_info().rss > self._most_resident


def _faults_of_other_threads() -> dict[int | None, int]:
    found = {}
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            with suppress(OSError):  # it has just ended
                stat = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
                found[thread.native_id] = int(stat.rpartition(b")")[2].split()[7])
    return found


def _near_limit() -> bool:
    now = memory()
    return now.available_bytes < _RESERVE * now.limit_bytes


class HeapRetention:
    """What `retain_heap` yields: whether the heap is being retained and, if it is not, why."""

    def __init__(self) -> None:
        self.active = False
        self.reason = ""
        self._users = 0
        self._stop = threading.Event()
        self._watcher: threading.Thread | None = None

    def __repr__(self) -> str:
        return "<heap retained>" if self.active else f"<heap not retained: {self.reason}>"

    def _start(self) -> None:
        global _retentions
        libc = glibc()
        if libc is None:
            self.reason = "this system's C library is not glibc"
        elif _near_limit():
            self.reason = "memory is nearly full"
        else:
            self.active = True
            _retentions += 1
            pool = _pool_bytes()
            if not libc.reserve(pool):
                libc.retain_without_limit()
            self._watcher = threading.Thread(
                target=self._watch, args=(libc, _Demand(pool)), name="perfnb-heap", daemon=True
            )
            self._watcher.start()

    def _watch(self, libc: Glibc, demand: _Demand) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            if _near_limit():
                self._release("memory became nearly full")
                libc.trim()
                return
            if not libc.is_unlimited and demand.exceeds_pool():
                libc.retain_without_limit()

    def _finish(self) -> None:
        self._stop.set()
        try:
            if self._watcher is not None:
                self._watcher.join()
        finally:
            self._release("the block has ended")
            if libc := glibc():
                libc.plug()

    def _release(self, reason: str) -> None:
        if self.active and (libc := glibc()):
            libc.stop_retaining()
            self.reason, self.active = reason, False


_lock = threading.Lock()
_current: HeapRetention | None = None
_retentions = 0


@contextmanager
def retain_heap() -> Iterator[HeapRetention]:
    """Within the block, memory that torch's CPU tensors free is kept for the next ones.

    It applies to the whole process, and blocks may nest. It backs off when less than a tenth of the
    memory limit is left, and gives the memory back on exit. Off glibc it does nothing; the object
    it yields says so in `active` and `reason`.
    """
    global _current
    with _lock:
        state = _current = _current or HeapRetention()
        state._users += 1
    try:
        with interrupts_deferred(), _lock:
            if not state.active and not state.reason:
                state._start()
        yield state
    finally:
        with interrupts_deferred(), _lock:
            state._users -= 1
            if state._users == 0:
                _current = None
                state._finish()


def possible() -> bool:
    return glibc() is not None


def prepare_baseline() -> None:
    """Call before timing plain torch, to block heap space freed since the last retention."""
    with interrupts_deferred(), _lock:
        if _current is None and (libc := glibc()):
            libc.plug()


def changed_for_good() -> bool:
    """Whether a job needed more than the pool, so that glibc's thresholds no longer adapt."""
    return (libc := glibc()) is not None and libc.thresholds_are_fixed


def retentions() -> int:
    return _retentions


def _forget_in_child() -> None:
    # A forked DataLoader worker inherits the settings but not the thread that watches the limit.
    global _current, _lock
    _lock = threading.Lock()
    if _current is not None:
        _current._release("this is a forked process")
        _current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
