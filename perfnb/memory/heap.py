"""Keep freed memory in the process, so that torch's next CPU tensor does not fault it in again.

glibc returns each large block to the system when it is freed, so a training step pays a page fault
for every 4 KiB of its activations. `mallopt` turns that off, for the whole process.
"""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from perfnb.memory.limits import memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MIB = 2**20
_RESERVE = 0.1
"""Retention ends when less than this share of the memory limit is left."""
_POLL_SECONDS = 0.2


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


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
        libc = _glibc()
        if libc is None:
            self.reason = "this system's C library is not glibc"
        elif _near_limit():
            self.reason = "memory is nearly full"
        else:
            self.active = True
            _retentions += 1
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)
            self._watcher = threading.Thread(target=self._watch, name="perfnb-heap", daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            if _near_limit():
                self._release("memory became nearly full")
                return

    def _finish(self) -> None:
        self._stop.set()
        try:
            if self._watcher is not None:
                self._watcher.join()
        finally:
            self._release("the block has ended")

    def _release(self, reason: str, trim: bool = True) -> None:
        libc = _glibc()
        if libc is None or not self.active:
            return
        # Any mallopt call ends glibc's adaptive thresholds for good, and its documented defaults
        # (128 KiB) fault more than a fresh process does. These are where adaptation would end up.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        if trim:
            libc.malloc_trim(ctypes.c_size_t(0))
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
        with _lock:
            if not state.active and not state.reason:
                state._start()
        yield state
    finally:
        with _lock:
            state._users -= 1
            if state._users == 0:
                _current = None
                state._finish()


def possible() -> bool:
    return _glibc() is not None


def ever_retained() -> bool:
    """Whether this process's allocator has been changed, and so differs from a fresh one's."""
    return _retentions > 0


def retentions() -> int:
    """How often retention has started in this process."""
    return _retentions


def _forget_in_child() -> None:
    # A forked DataLoader worker inherits the settings but not the thread that watches the limit.
    global _current, _lock
    _lock = threading.Lock()
    if _current is not None:
        _current._release("this is a forked process", trim=False)
        _current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
