"""Reads the CPU time, page faults and context switches of a thread or the process."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

if sys.platform != "win32":
    import resource


class Usage(NamedTuple):
    cpu: float
    system: float = 0.0
    faults: int = 0
    waits: int = 0  # voluntary context switches
    preemptions: int = 0  # involuntary ones

    def since(self, before: Usage) -> Usage:
        return Usage._make(a - b for a, b in zip(self, before, strict=True))


def of_thread() -> Usage:
    """Only Linux counts more than CPU time by thread."""
    if sys.platform != "linux":
        return Usage(time.thread_time())
    used = resource.getrusage(resource.RUSAGE_THREAD)
    return Usage(time.thread_time(), used.ru_stime, used.ru_minflt, used.ru_nvcsw, used.ru_nivcsw)


def process_faults() -> int:
    if sys.platform == "win32":
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
