"""The process's memory."""

from __future__ import annotations

import math
import sys

import psutil


class MemoryGauge:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._peak_before = self._peak()

    def __call__(self) -> dict[str, float]:
        # Activations are gone between steps, so the largest sample is not the peak. The system's
        # high-water mark is the peak, but only if this run raised it.
        now, peak = self._process.memory_info().rss, self._peak()
        return {
            "memory_bytes": now,
            "peak_memory_bytes": max(now, peak) if peak > self._peak_before else math.nan,
        }

    def _peak(self) -> int:
        if sys.platform == "win32":
            return self._process.memory_info().peak_wset
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
