"""Reuse memory: keep the C heap that freed tensors leave, and cache the batches' buffers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perfnb.memory import heap
from perfnb.memory.cache import ArrayCache, using
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target

_CODE = """
if "retained_heap" not in globals():  # retained_heap.close() gives the memory back
    retained_heap = contextlib.ExitStack()
retained_heap.enter_context(perfnb.retain_heap())
"""


class Cache(Speedup):
    name, title, effect, finding = "cache", "heap retention", Effect.EXACT, "page-faults"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if not heap.possible():
            return "this system's C library is not glibc"
        return [True] if target.device.type == "cpu" else "the activations are on the GPU"

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        cache = ArrayCache()

        def gauge() -> dict[str, float]:
            about_heap = "and the heap is retained"
            if not retention.active:
                about_heap = f"but the heap is not retained: {retention.reason}"
            target.note("cache", f"Buffers are reused, {about_heap}.")
            stats = cache.stats()
            return {
                "cache_hits": stats.hits,
                "cache_misses": stats.misses,
                "cache_evictions": stats.evictions,
                "cache_bytes": stats.cached_bytes + stats.used_bytes,
            }

        gauges = target.recorder.gauges if target.recorder else []
        with heap.retain_heap() as retention, using(cache):
            gauges.append(gauge)
            try:
                yield
            finally:
                gauges.remove(gauge)

    def snippet(self, target: Target, value: Any) -> str:
        return _CODE
