"""A cache of buffers that come back by themselves."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import numpy.typing as npt
import torch

from perfnb.errors import PerfnbError, whole_number
from perfnb.memory.limits import memory

SMALL_ELEMENTS = 1024
"""A request below this many elements may take a free buffer of any size that fits."""


@dataclass(frozen=True)
class CacheStats:
    hits: int
    misses: int
    evictions: int
    cached_bytes: int
    """Held in free buffers; never above `max_bytes`."""
    used_bytes: int
    """Held in buffers that some array still refers to."""
    max_bytes: int


class _Lease:
    """The owner of every view of a lent buffer: it dies when the last of them does."""

    def __init__(self, buffer: torch.Tensor, nbytes: int) -> None:
        self.buffer = buffer  # the memory outlives the cache if an array does
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (buffer.data_ptr(), False),
        }


class ArrayCache:
    """Hands out uninitialised arrays, and reuses their memory once no view of it is left.

    A request takes the smallest free buffer that fits, if that is at most twice its size. Free
    buffers are kept up to `max_bytes` (by default a quarter of the memory available), and the one
    freed longest ago goes first. Any thread may call any method.
    """

    def __init__(
        self,
        max_bytes: int | None = None,
        *,
        device: str | torch.device = "cpu",
        pinned: bool = False,
    ) -> None:
        if str(device) != "cpu" or pinned:
            raise PerfnbError(
                "ArrayCache serves ordinary CPU memory only; for device or pinned memory use "
                "torch.empty, whose allocators cache both."
            )
        if max_bytes is None:
            max_bytes = memory().available_bytes // 4
        self._max_bytes = whole_number("max_bytes", max_bytes, 0)
        self._lock = threading.Lock()
        self._tickets = itertools.count()
        self._free: OrderedDict[int, torch.Tensor] = OrderedDict()  # by ticket, oldest first
        self._by_size: list[tuple[int, int]] = []  # (bytes, -ticket), sorted
        self._lent: dict[weakref.ref[_Lease], torch.Tensor] = {}
        self._unwatched: set[weakref.ref[_Lease]] = set()
        self._returned: deque[weakref.ref[_Lease]] = deque()
        self._hits = self._misses = self._evictions = self._cached_bytes = self._used_bytes = 0

    @overload
    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = ...) -> torch.Tensor: ...
    @overload
    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> npt.NDArray[Any]: ...
    def empty(self, shape: Any, dtype: Any = torch.float32) -> Any:
        """A contiguous tensor for a torch dtype, or a NumPy array for a NumPy dtype."""
        shape = _checked_shape(shape)
        as_tensor = isinstance(dtype, torch.dtype)
        if not as_tensor:
            dtype = _checked_numpy_dtype(dtype)
        elements = math.prod(shape)
        if elements == 0:
            return torch.empty(shape, dtype=dtype) if as_tensor else np.empty(shape, dtype)
        raw = np.asarray(self._lend(elements * dtype.itemsize, elements < SMALL_ELEMENTS))
        if as_tensor:
            # detach(): autograd forbids in-place changes to an op's output if it is a view.
            return torch.from_numpy(raw).view(dtype).view(shape).detach()
        return raw.view(dtype).reshape(shape)

    def stats(self) -> CacheStats:
        with self._settled():
            return CacheStats(
                self._hits,
                self._misses,
                self._evictions,
                self._cached_bytes,
                self._used_bytes,
                self._max_bytes,
            )

    def clear(self) -> None:
        """Release every free buffer. Arrays in use and the counts are not affected."""
        with self._settled():
            self._free.clear()
            self._by_size.clear()
            self._cached_bytes = 0

    def _lend(self, nbytes: int, small: bool) -> _Lease:
        with self._settled():
            at = bisect.bisect_left(self._by_size, (nbytes,))
            if at < len(self._by_size) and (small or self._by_size[at][0] <= 2 * nbytes):
                buffer = self._take(at)
                self._hits += 1
            else:
                buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
                self._misses += 1
            lease = _Lease(buffer, nbytes)
            # The callback is a C function on purpose. Python code that runs when a tensor is freed
            # is often the first to run after a long torch call, and would swallow a Ctrl-C.
            ref = weakref.ref(lease, self._returned.append)
            self._lent[ref] = buffer
            self._unwatched.add(ref)
            self._used_bytes += buffer.nbytes
            if self._used_bytes + self._cached_bytes > self._max_bytes:
                self._watch_leases()
            return lease

    def _watch_leases(self) -> None:
        """Returns can now break the cap, so settle each at once instead of at the next call."""
        while self._unwatched:
            ref = self._unwatched.pop()
            if (lease := ref()) is not None:
                buffer = self._lent.pop(ref)
                self._lent[weakref.ref(lease, self._return_now)] = buffer

    def _return_now(self, ref: weakref.ref[_Lease]) -> None:
        self._returned.append(ref)
        self._settle_if_idle()

    def _settle_if_idle(self) -> None:
        # Never wait: the collector can free an array on the thread that holds the lock. Whoever
        # holds it calls this after letting go.
        while self._returned and self._lock.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._lock.release()

    @contextmanager
    def _settled(self) -> Iterator[None]:
        with self._lock:
            self._settle()
            yield
        self._settle_if_idle()

    def _settle(self) -> None:
        while self._returned:
            ref = self._returned.popleft()
            self._unwatched.discard(ref)
            buffer = self._lent.pop(ref, None)
            if buffer is None:  # its watcher was replaced just as it died
                continue
            self._used_bytes -= buffer.nbytes
            if buffer.nbytes > self._max_bytes:  # keeping it would push out all the others
                self._evictions += 1
                continue
            ticket = next(self._tickets)
            self._free[ticket] = buffer
            # Among equal sizes the newest sorts first: it is the likeliest to be in the CPU cache.
            bisect.insort(self._by_size, (buffer.nbytes, -ticket))
            self._cached_bytes += buffer.nbytes
            while self._cached_bytes > self._max_bytes:
                ticket, oldest = next(iter(self._free.items()))
                self._take(bisect.bisect_left(self._by_size, (oldest.nbytes, -ticket)))
                self._evictions += 1

    def _take(self, at: int) -> torch.Tensor:
        nbytes, negated_ticket = self._by_size.pop(at)
        self._cached_bytes -= nbytes
        return self._free.pop(-negated_ticket)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise PerfnbError(f"shape is {shape!r}; give whole numbers of at least 0.")


def _checked_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        checked: np.dtype[Any] = np.dtype(dtype)
        if not checked.hasobject and checked.itemsize:
            return checked
    except TypeError:
        pass
    raise PerfnbError(f"dtype is {dtype!r}; give a torch or NumPy number type.")


_active: ContextVar[ArrayCache | None] = ContextVar("perfnb_cache", default=None)


@contextmanager
def using(cache: ArrayCache) -> Iterator[None]:
    """Serve `new_tensor` from `cache` here and on prefetch threads started here; then empty it."""
    token = _active.set(cache)
    try:
        yield
    finally:
        _active.reset(token)
        cache.clear()


def new_tensor(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An uninitialised CPU tensor, from the run's cache if there is one."""
    cache = _active.get()
    if cache is None:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return cache.empty(shape, dtype)


def new_images(n: int, c: int, h: int, w: int, channels_last: bool) -> torch.Tensor:
    """Like `new_tensor`, for float32 images in either layout."""
    if channels_last:
        return new_tensor((n, h, w, c)).permute(0, 3, 1, 2).detach()
    return new_tensor((n, c, h, w))
