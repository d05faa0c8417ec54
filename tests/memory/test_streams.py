"""Pinned and device buffers wait for their streams."""

import sys
import weakref

import numpy as np
import pytest
import torch

from perfnb import ArrayCache, PerfnbError
from tests.support.jobs import eventually
from tests.support.late_device import LateDevice

kinds = pytest.mark.parametrize(
    "kind", [{"pinned": True}, {"device": "cuda"}], ids=["pinned", "device"]
)


@pytest.fixture
def device(monkeypatch):
    return LateDevice(monkeypatch)


def used_once(cache, stream, size=100):
    """The address of an array that is freed while `stream` still has work on it."""
    array = cache.empty(size, torch.uint8)
    stream.enqueue(lambda: None)
    return array.data_ptr()


@kinds
def test_a_buffer_is_reused_only_after_its_streams_event(device, kind):
    cache, side = ArrayCache(**kind), torch.cuda.Stream()
    with torch.cuda.stream(side):
        address = used_once(cache, side)
    device.main.synchronize()
    held = cache.empty(100, torch.uint8)
    assert held.data_ptr() != address and side.done == 0
    side.synchronize()
    assert cache.empty(100, torch.uint8).data_ptr() == address


@kinds
def test_a_second_stream_can_be_named(device, kind):
    cache, other = ArrayCache(**kind), torch.cuda.Stream()
    array = cache.empty(100)
    cache.record_stream(array[5:], other)
    other.enqueue(lambda: None)
    del array
    held = cache.empty(100)
    assert cache.stats().hits == 0
    other.synchronize()
    assert cache.empty(100).data_ptr() != held.data_ptr() and cache.stats().hits == 1


@kinds
@pytest.mark.parametrize("size", [100, 500])
def test_an_evicted_buffer_is_kept_until_its_stream_is_done(device, kind, size):
    cache = ArrayCache(150, **kind)
    array = cache.empty(size, torch.uint8)
    buffer = weakref.ref(*cache._lent.values())
    device.main.enqueue(lambda: None)
    del array
    used_once(cache, device.main)
    assert (cache.stats().evictions, cache.stats().cached_bytes) == (
        1,
        100,
    ) and buffer() is not None
    device.main.synchronize()
    cache.stats()
    assert buffer() is None


@pytest.mark.parametrize("how", ["clear", "die"])
def test_memory_goes_back_to_torch_only_after_the_stream(device, how):
    cache = ArrayCache(pinned=True)
    used_once(cache, device.main)
    if how == "clear":
        cache.clear()
    else:
        calls, buffer = [], weakref.ref(*cache._lent.values())
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        del cache
        sys.setprofile(None)
        assert calls == []  # Python code here could swallow a Ctrl-C
        eventually(lambda: buffer() is None)
    assert device.main.done == 1


def test_a_device_cache_is_capped_by_the_devices_memory_and_has_no_numpy_arrays(device):
    cache = ArrayCache(device="cuda")
    assert cache.stats().max_bytes == 1000
    with pytest.raises(PerfnbError, match="torch dtype"):
        cache.empty(3, np.float32)


@pytest.mark.gpu
def test_on_a_gpu():
    pinned, on_device, copies = ArrayCache(pinned=True), ArrayCache(device="cuda"), []
    torch.cuda._sleep(1_000_000_000)
    for value in range(20):
        staging = pinned.empty(1 << 18).fill_(value)
        assert staging.is_pinned()
        copies.append(on_device.empty(1 << 18).copy_(staging, non_blocking=True).mean())
    assert torch.stack(copies).tolist() == list(range(20))
    hits = pinned.stats().hits, on_device.stats().hits
    torch.cuda.synchronize()
    assert pinned.empty(1 << 18).is_pinned() and on_device.empty(1 << 18).is_cuda
    assert (pinned.stats().hits, on_device.stats().hits) == (hits[0] + 1, hits[1] + 1)
