"""A cache that reuses an array's memory once the array has been freed."""

from __future__ import annotations

import _thread
import atexit
import bisect
import itertools
import math
import operator
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

import numpy as np
import numpy.typing as npt
import torch

from perfnb.errors import PerfnbError, whole_number
from perfnb.memory.limits import memory
from perfnb.memory.streams import Allocator

SMALL_ELEMENTS = 1024
"""A request below this many elements may take a free buffer of any size that fits."""
_SWEEP_SECONDS = 0.1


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


@dataclass(eq=False)
class _Buffer:
    storage: torch.UntypedStorage
    nbytes: int
    streams: list[Any] = field(default_factory=list)
    """The CUDA streams that may use the buffer while it is lent."""
    events: list[Any] = field(default_factory=list)
    """Events recorded on those streams when the buffer was returned."""

    def is_idle(self) -> bool:
        return all(event.query() for event in self.events)


_Lease = weakref.ref[torch.UntypedStorage]
"""A weak reference to the storage that all views of an array share. It dies with the last view."""


class ArrayCache:
    """Hands out uninitialised arrays, and reuses their memory once no view of it is left.

    A request takes the smallest free buffer that fits, if that is at most twice its size. Free
    buffers are kept up to `max_bytes` (by default a quarter of the memory available), and the one
    freed longest ago goes first. Any thread may call any method.

    A pinned or CUDA buffer is reused only when the stream that was current at `empty` has done the
    work that it was given while the array lived.
    """

    def __init__(
        self,
        max_bytes: int | None = None,
        *,
        device: str | torch.device = "cpu",
        pinned: bool = False,
    ) -> None:
        self._allocator = Allocator(device, pinned)
        if max_bytes is None:
            place = self._allocator.device
            on_cpu = place.type == "cpu"
            max_bytes = (
                memory().available_bytes if on_cpu else torch.cuda.mem_get_info(place)[0]
            ) // 4
        self._max_bytes = whole_number("max_bytes", max_bytes, 0)
        self._lock = threading.Lock()
        self._tickets = itertools.count()
        self._free: OrderedDict[int, _Buffer] = OrderedDict()  # by ticket, oldest first
        self._by_size: list[tuple[int, int]] = []  # (bytes, -ticket), sorted
        self._lent: dict[_Lease, _Buffer] = {}
        self._sweeper: threading.Thread | None = None
        self._returned: deque[_Lease] = deque()
        # An evicted buffer waits here until idle, or torch would reuse it while a stream does.
        self._retired: list[_Buffer] = []
        if self._allocator.streams():
            _when_dead(self, partial(_drain, self._lent, self._free, self._retired))
        self._hits = self._misses = self._evictions = self._cached_bytes = self._used_bytes = 0

    @overload
    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = ...) -> torch.Tensor: ...
    @overload
    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> npt.NDArray[Any]: ...
    def empty(self, shape: Any, dtype: Any = torch.float32) -> Any:
        """A contiguous tensor for a torch dtype, or a NumPy array for a NumPy dtype."""
        shape = _checked_shape(shape)
        if isinstance(dtype, torch.dtype):
            return self._tensor(shape, dtype, math.prod(shape))
        dtype = _checked_numpy_dtype(dtype)
        if self._allocator.device.type != "cpu":
            raise PerfnbError("NumPy arrays cannot live on a GPU; give a torch dtype.")
        elements = math.prod(shape)
        raw = self._tensor((elements * dtype.itemsize,), torch.uint8, elements)
        return np.ndarray(shape, dtype, raw.numpy())

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        """Declare that `stream` also uses `tensor`, so that reuse waits for that stream too."""
        with self._lock:
            self._settle()
            buffer = self._lent.get(weakref.ref(tensor.untyped_storage()))
            if buffer is not None:
                buffer.streams.append(stream)
            elif tensor.numel():
                raise PerfnbError("The tensor is not from this cache; use its own record_stream.")

    def stats(self) -> CacheStats:
        with self._lock:
            self._settle()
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
        with self._lock:
            self._settle()
            _wait_for([*self._free.values(), *self._retired])
            self._free.clear()
            self._by_size.clear()
            self._retired.clear()
            self._cached_bytes = 0

    def _tensor(self, shape: tuple[int, ...], dtype: torch.dtype, elements: int) -> torch.Tensor:
        if elements == 0:
            return torch.empty(shape, dtype=dtype, device=self._allocator.device)
        storage = self._lend(math.prod(shape) * dtype.itemsize, elements < SMALL_ELEMENTS)
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, ())

    def _lend(self, nbytes: int, small: bool) -> torch.UntypedStorage:
        with self._lock:
            self._settle()
            buffer = self._best_fit(nbytes, math.inf if small else 2 * nbytes)
            if buffer is None:
                buffer = _Buffer(self._allocator.allocate(nbytes).untyped_storage(), nbytes)
                self._misses += 1
            else:
                self._hits += 1
            buffer.streams, buffer.events = self._allocator.streams(), []
            lease = buffer.storage[:nbytes]  # this keeps the memory if it outlives the cache
            # The callback is a C function on purpose. Python code that runs when a tensor is freed
            # is often the first to run after a long torch call, and would swallow a Ctrl-C.
            ref = weakref.ref(lease, self._returned.append)
            self._lent[ref] = buffer
            self._used_bytes += buffer.nbytes
            if self._could_pass_cap() and not (self._sweeper and self._sweeper.is_alive()):
                self._sweeper = threading.Thread(
                    target=_sweep, args=(weakref.ref(self),), name="perfnb-cache", daemon=True
                )
                self._sweeper.start()
            return lease

    def _best_fit(self, least: int, most: float) -> _Buffer | None:
        for at in range(bisect.bisect_left(self._by_size, (least,)), len(self._by_size)):
            nbytes, negated_ticket = self._by_size[at]
            if nbytes > most:
                break
            if self._free[-negated_ticket].is_idle():
                return self._take(at)
        return None

    def _could_pass_cap(self) -> bool:
        return self._used_bytes + self._cached_bytes > self._max_bytes

    def _sweep_once(self) -> bool:
        """Reclaim freed buffers, and return whether the cache could still exceed its cap."""
        if not self._returned and self._could_pass_cap():
            return True  # skip the lock: a child forked while it is held would deadlock
        with self._lock:
            self._settle()
            if not self._could_pass_cap():
                self._sweeper = None
            return self._sweeper is not None

    def _settle(self) -> None:
        while self._returned:
            buffer = self._lent.pop(self._returned.popleft())
            self._used_bytes -= buffer.nbytes
            # These events may be recorded late, but never before the array's last use.
            buffer.events = [stream.record_event() for stream in buffer.streams]
            if buffer.nbytes > self._max_bytes:  # keeping it would push out all the others
                self._retired.append(buffer)
                self._evictions += 1
                continue
            ticket = next(self._tickets)
            self._free[ticket] = buffer
            # Among equal sizes the newest sorts first: it is the likeliest to be in the CPU cache.
            bisect.insort(self._by_size, (buffer.nbytes, -ticket))
            self._cached_bytes += buffer.nbytes
            while self._cached_bytes > self._max_bytes:
                ticket, oldest = next(iter(self._free.items()))
                at = bisect.bisect_left(self._by_size, (oldest.nbytes, -ticket))
                self._retired.append(self._take(at))
                self._evictions += 1
        if self._retired:
            self._retired[:] = [buffer for buffer in self._retired if not buffer.is_idle()]

    def _take(self, at: int) -> _Buffer:
        nbytes, negated_ticket = self._by_size.pop(at)
        self._cached_bytes -= nbytes
        return self._free.pop(-negated_ticket)


_watches: dict[object, weakref.ref[ArrayCache]] = {}
atexit.register(_watches.clear)  # no thread can start while Python shuts down


def _when_dead(cache: ArrayCache, work: Callable[[], None]) -> None:
    """Like `weakref.finalize`, but on a thread of its own, where `work` cannot swallow a Ctrl-C."""

    def run() -> None:
        _watches.pop(work, None)
        work()

    # Only C functions run in the callback: `next` takes the dead reference as its default.
    start = map(_thread.start_new_thread, [run], [()])
    _watches[work] = weakref.ref(cache, partial(next, start))


def _sweep(watch: weakref.ref[ArrayCache]) -> None:
    """Keep a cache within its cap as its arrays are freed, even if it is not called again."""
    while (cache := watch()) is not None and cache._sweep_once():
        del cache
        time.sleep(_SWEEP_SECONDS)


def _wait_for(buffers: list[_Buffer]) -> None:
    for buffer in buffers:
        for event in buffer.events:
            event.synchronize()


def _drain(lent: dict[_Lease, _Buffer], free: dict[int, _Buffer], retired: list[_Buffer]) -> None:
    """Wait for the device to finish with a dead cache's buffers, before torch can reuse them."""
    for buffer in lent.values():
        buffer.events = [stream.record_event() for stream in buffer.streams]
    _wait_for([*lent.values(), *free.values(), *retired])


def _checked_shape(shape: Any) -> tuple[int, ...]:
    with suppress(TypeError):
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if all(size >= 0 for size in sizes):
            return sizes
    raise PerfnbError(f"shape is {shape!r}; give whole numbers of at least 0.")


def _checked_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    with suppress(TypeError):
        checked: np.dtype[Any] = np.dtype(dtype)
        if not checked.hasobject and checked.itemsize:
            return checked
    raise PerfnbError(f"dtype is {dtype!r}; give a torch or NumPy number type.")


_active: ContextVar[ArrayCache | None] = ContextVar("perfnb_cache", default=None)
active_cache = _active.get


@contextmanager
def using(cache: ArrayCache) -> Iterator[None]:
    """Serve `new_tensor` from `cache` here and on prefetch threads started here; then empty it."""
    before = _active.get()
    try:
        _active.set(cache)
        yield
    finally:
        _active.set(before)  # not `reset`, since a generator's block may end in another context
        cache.clear()


def new_tensor(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An uninitialised CPU tensor, from the run's cache if there is one."""
    if (cache := active_cache()) is None:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return cache.empty(shape, dtype)
