"""Steers glibc's allocator through its public calls.

glibc serves a request from a free block of its heap if one fits, and never returns a block to the
system while something above it is in use. So one large free block under a small used one retains
memory, with no setting changed. That matters because any `mallopt` threshold ends glibc's adaptive
thresholds for good, and a later baseline would then fault less, or more, than in a fresh process.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAX_MMAP_THRESHOLD = 32 * 2**20
_SMALLEST_BLOCK = 120 * 2**10
"""Just under the lowest size for which glibc asks the system for a mapping."""


class Glibc:
    def __init__(self) -> None:
        # PyDLL keeps the GIL, which a busy thread would otherwise hold for 5 ms after each call.
        libc, address, size = ctypes.PyDLL(None), ctypes.c_void_p, ctypes.c_size_t
        libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = address
        libc.malloc.argtypes = libc.malloc_trim.argtypes = libc.sbrk.argtypes = [size]
        libc.realloc.argtypes = [address, size]
        libc.free.restype, libc.free.argtypes = None, [address]
        self._libc = libc
        self._fence: list[int] = []
        self._plugs: list[int] = []
        self._grown = range(0)
        """The addresses that retention has added to the heap."""
        self._is_retaining = self.is_unlimited = False
        self.thresholds_are_fixed = False

    def reserve(self, nbytes: int) -> bool:
        """Add a free block of `nbytes` to the main heap. False if this thread does not use it."""
        start, pieces, size = self._end(), [], _MAX_MMAP_THRESHOLD
        self._is_retaining = True
        self._grown = range(self._grown.start or start, self._grown.stop)
        try:
            # Only a request below the mmap threshold grows the heap. Freed, the pieces merge.
            while self._end() < start + nbytes and size >= _SMALLEST_BLOCK:
                if piece := self._from_heap(size):
                    pieces.append(piece)
                else:
                    size = _smaller(size)
            if pieces and size >= _SMALLEST_BLOCK:
                self._fence.append(pieces.pop())
        finally:
            self._free(pieces)
            self._free(self._plugs)
        return bool(self._fence)

    def retain_without_limit(self) -> None:
        """Retain any amount, on every thread. This cannot be fully undone."""
        self.is_unlimited = self.thresholds_are_fixed = True
        self._libc.mallopt(_M_MMAP_MAX, 0)
        self._libc.mallopt(_M_TRIM_THRESHOLD, -1)

    def stop_retaining(self) -> None:
        if self.is_unlimited:
            # The documented defaults (128 KiB) would fault far more than a fresh process does, so
            # use the values that the adaptive thresholds reach with large tensors.
            self._libc.mallopt(_M_MMAP_MAX, 65536)
            self._libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)
        self._free(self._fence)
        self.is_unlimited = False

    def trim(self) -> None:
        self._libc.malloc_trim(0)

    def plug(self) -> None:
        """Allocate the free blocks left by retention, so that a later baseline cannot reuse them.

        These blocks are never written, so they take address space but no memory.
        """
        if not self._grown.start:
            return
        self.trim()
        end = self._end()
        others: list[int] = []
        if self._is_retaining:
            self._is_retaining, self._grown = False, range(self._grown.start, end)
        size = end - self._grown.start
        try:
            while size >= _SMALLEST_BLOCK:
                block = self._from_heap(size)
                if block and block + size <= end:
                    is_ours = block < self._grown.stop and block + size > self._grown.start
                    (self._plugs if is_ours else others).append(block)
                else:
                    self._libc.free(block)
                    size = _smaller(size)
        finally:
            self._free(others)
        self.trim()

    def _end(self) -> int:
        return int(self._libc.sbrk(0))

    def _from_heap(self, size: int) -> int | None:
        """A block of the main heap, or None where glibc would map it or use a thread's heap."""
        block: int | None = self._libc.malloc(size)
        if block is None or _heap_start() <= block < self._end():
            return block
        # Freeing a mapped block raises the adaptive thresholds to its size, so shrink it first.
        self._libc.free(self._libc.realloc(block, 1))
        return None

    def _free(self, blocks: list[int]) -> None:
        while blocks:
            self._libc.free(blocks.pop())


def _smaller(size: int) -> int:
    return max(size * 3 // 4, _SMALLEST_BLOCK) if size > _SMALLEST_BLOCK else 0


@cache
def _heap_start() -> int:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    starts = (int(line.partition(b"-")[0], 16) for line in lines if line.endswith(b" [heap]"))
    return min(starts, default=sys.maxsize)


@cache
def glibc() -> Glibc | None:
    return Glibc() if platform.libc_ver()[0] == "glibc" else None
