import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfnb import ArrayCache, PerfnbError
from perfnb.memory import cache as cache_module
from perfnb.memory.limits import Memory
from tests.support.jobs import eventually

BYTE = torch.uint8


def test_a_freed_buffer_is_reused_for_another_shape_and_dtype():
    cache = ArrayCache()
    address = cache.empty((4, 512), torch.float32).data_ptr()
    again = cache.empty((2, 2, 1024), torch.bfloat16)
    assert (again.data_ptr(), again.shape, again.dtype) == (address, (2, 2, 1024), torch.bfloat16)
    assert again.is_contiguous() and address % 64 == 0
    assert (cache.stats().hits, cache.stats().misses) == (1, 1)


@pytest.mark.parametrize(
    ("dtype", "keep"),
    [
        (torch.float32, lambda t: t),
        (torch.float32, lambda t: t[2:3, ::2]),
        (torch.float32, lambda t: t.detach().T),
        (torch.float32, lambda t: t.numpy()[1]),
        (np.float32, lambda a: a[1:].T[0]),
        (np.float32, lambda a: torch.from_numpy(a)[3]),
    ],
)
def test_what_the_user_keeps_never_changes(dtype, keep):
    cache, kept = ArrayCache(), []
    for value in range(20):
        batch = cache.empty((4, 6), dtype)
        batch[...] = value
        kept.append(keep(batch))
        del batch
        gc.collect(0)
    assert all((part == value).all() for value, part in enumerate(kept))
    assert cache.stats().hits == 0
    kept.clear()
    assert (cache.stats().used_bytes, cache.stats().cached_bytes) == (0, 20 * 96)


def test_autograd_keeps_a_saved_buffer_out_of_the_cache():
    cache, weight = ArrayCache(), torch.ones(8, requires_grad=True)
    loss = (cache.empty(8).fill_(3) * weight).sum()
    cache.empty(8).fill_(-1)
    loss.backward()
    assert weight.grad.tolist() == [3] * 8


def test_the_oldest_freed_are_evicted_first():
    cache = ArrayCache(1000)
    arrays = [cache.empty(100, BYTE) for _ in range(20)]
    addresses = [array.data_ptr() for array in arrays]
    buffers = {buffer.storage.data_ptr(): weakref.ref(buffer) for buffer in cache._lent.values()}

    def gone():
        return [address for address in addresses if buffers[address]() is None]

    for freed in range(1, 21):
        arrays.pop(0)
        # Without a call of the cache: the cap must hold even if none ever comes.
        if freed in (10, 11, 14, 20):
            eventually(lambda freed=freed: gone() == addresses[: freed - 10])
    assert (cache.stats().evictions, cache.stats().cached_bytes) == (10, 1000)
    arrays = [cache.empty(100, BYTE) for _ in range(10)]
    assert {array.data_ptr() for array in arrays} == set(addresses[10:])


@pytest.mark.parametrize(
    ("request_size", "hit"),
    [
        (4096, True),
        (4097, False),
        (2048, True),
        (2047, False),
        (1024, False),
        (1023, True),
        (1, True),
    ],
)
def test_a_buffer_serves_down_to_half_its_size_and_any_small_array(request_size, hit):
    cache = ArrayCache()
    cache.empty(4096)
    assert cache.empty(request_size).untyped_storage().nbytes() == 4 * request_size
    assert cache.stats().hits == hit


def test_the_smallest_that_fits_is_taken():
    cache = ArrayCache()
    arrays = {size: cache.empty(size) for size in (3500, 2500, 3000, 1500)}
    best = arrays[2500].data_ptr()
    arrays.clear()
    assert cache.empty(2000).data_ptr() == best


def test_an_array_above_the_cap_does_not_push_out_the_others():
    cache = ArrayCache(1000)
    cache.empty(400, BYTE)
    cache.empty(5000, BYTE)
    assert cache.empty((3, 0)).shape == (3, 0)
    stats = cache.stats()
    assert (stats.cached_bytes, stats.used_bytes, stats.evictions) == (400, 0, 1)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6000)), max_size=60))
def test_counts_match_a_naive_model(moves):
    cache, held, free, evictions = ArrayCache(5000), [], [], 0
    for allocate, number in moves:
        if allocate or not held:
            fits = [
                s for s in free if number and number <= s and (number < 1024 or s <= 2 * number)
            ]
            size = min(fits, default=number)
            if fits:
                del free[max(i for i, s in enumerate(free) if s == size)]
            held.append((cache.empty(number, BYTE), size))
        elif (size := held.pop(number % len(held))[1]) > 5000:
            evictions += 1
        elif size:
            free.append(size)
            while sum(free) > 5000:
                free, evictions = free[1:], evictions + 1
        stats = cache.stats()
        assert (stats.cached_bytes, stats.evictions) == (sum(free), evictions)
        assert stats.used_bytes == sum(size for _, size in held)


@pytest.mark.parametrize("cap", [3000, 10**6])
def test_threads_never_share_a_buffer(cap):
    cache, clashes = ArrayCache(cap), []

    def work(mark):
        for turn in range(500):
            array = cache.empty(100 + turn % 7 * 50, np.int32)
            array[:] = mark
            cycle = [cache.empty(10)]  # freed by the collector, at any moment
            cycle.append(cycle)
            if (array != mark).any():
                clashes.append(mark)

    threads = [threading.Thread(target=work, args=(mark,)) for mark in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gc.collect()
    stats = cache.stats()
    assert not clashes
    assert (stats.hits + stats.misses, stats.used_bytes) == (4000, 0)


@pytest.mark.parametrize(("cap", "kept"), [(400, 400), (399, 0)])
def test_freeing_runs_no_python_code_that_could_swallow_an_interrupt(cap, kept):
    cache, calls = ArrayCache(cap), []
    array = cache.empty(100)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del array
    sys.setprofile(None)
    assert calls == []
    assert cache.stats().cached_bytes == kept


def test_arrays_outlive_a_cleared_or_dead_cache():
    cache = ArrayCache()
    kept = cache.empty(10**6).fill_(7)
    cache.empty(10)
    cache.clear()
    assert cache.stats().cached_bytes == 0
    del cache
    gc.collect()
    torch.zeros(10**6)
    assert (kept == 7).all()


def test_the_default_cap_is_a_quarter_of_what_is_available(monkeypatch):
    monkeypatch.setattr(cache_module, "memory", lambda: Memory(16_000, 4_000))
    assert ArrayCache().stats().max_bytes == 1000


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ArrayCache(-1),
        lambda: ArrayCache("1GB"),
        lambda: ArrayCache(device="tpu"),
        lambda: ArrayCache(device="cuda:99"),
        lambda: ArrayCache().record_stream(torch.ones(1), None),
        lambda: ArrayCache().empty((2, -1)),
        lambda: ArrayCache().empty(2.5),
        lambda: ArrayCache().empty(2, object),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(PerfnbError):
        mistake()
