"""Prefetch and the caches, under load. No check here depends on how long anything takes."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from perfnb.data.prefetch import prefetch
from perfnb.memory.cache import ArrayCache
from perfnb.memory.heap import retain_heap
from perfnb.records.checkup import Check, Skip, require

_BATCHES, _THREADS = 200, 4


def checks(device: torch.device) -> dict[str, Check]:
    last: dict[str, Check] = {"cpu: heap retention": _heap}
    if device.type == "cuda":
        last = {"cuda: pinned cache under load": partial(_pinned_cache, device)}
    return {
        f"{device.type}: prefetch under load": partial(_prefetch, device),
        f"{device.type}: array cache under load": partial(_cache, device),
        **last,
    }


def keep_busy(device: torch.device, cycles: int = 2_000_000) -> None:
    """Queue work on a GPU, so that the host runs ahead of it."""
    if device.type == "cuda":
        torch.cuda._sleep(cycles)


def _prefetch(device: torch.device) -> str:
    cache = ArrayCache()

    def source() -> Iterator[Tensor]:
        for number in range(_BATCHES):
            time.sleep(0.001 * (number % 3 == 0))
            yield cache.empty(1 << 18).fill_(number)
        raise EOFError

    extremes, has_raised = [], False
    try:
        for number, batch in enumerate(prefetch(source(), depth=4, device=device)):
            time.sleep(0.004 * (number % 7 == 0))  # so that the queue both fills and runs dry
            keep_busy(device)
            extremes.append(torch.stack(batch.aminmax()))
    except EOFError:
        has_raised = True
    expected = [[number] * 2 for number in range(_BATCHES)]
    require(torch.stack(extremes).tolist() == expected, "a batch was lost, moved or overwritten")
    require(has_raised, "the source's error did not reach the loop")
    return f"{_BATCHES} batches arrived whole and in order"


def _cache(device: torch.device) -> str:
    cache = ArrayCache(1 << 22, device=device)

    def churn(thread: int) -> None:
        sizes, held = random.Random(thread), deque[tuple[int, Tensor]]()
        for turn in range(300):
            mark = 1000 * thread + turn
            held.append((mark, cache.empty(sizes.randrange(1 << 14, 1 << 18)).fill_(mark)[1:]))
            if len(held) > 3:
                mark, view = held.popleft()
                require((view == mark).all(), "a buffer was reused while a view of it was alive")

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(churn, range(_THREADS)))
    stats = cache.stats()
    require(stats.hits, "no buffer was reused")
    require(stats.cached_bytes <= stats.max_bytes, "the cache holds more than its limit")
    return f"{_THREADS} threads reused {stats.hits:,} buffers"


def _pinned_cache(device: torch.device) -> None:
    cache, means = ArrayCache(pinned=True), []
    for number in range(50):
        keep_busy(device, 10_000_000)
        means.append(cache.empty(1 << 18).fill_(number).to(device, non_blocking=True).mean())
    require(torch.stack(means).tolist() == list(range(50)), "a buffer was reused in mid-copy")


def _heap() -> None:
    with retain_heap() as retention:
        if not retention.active:
            raise Skip(retention.reason)
        held = deque[Tensor](maxlen=3)
        for number in range(30):
            held.append(torch.full(((1 + number % 4) << 20,), float(number)))
            require((held[0] == max(0, number - 2)).all(), "a live tensor was overwritten")
    require((held[-1] == 29).all(), "a live tensor was lost when the heap was given back")
