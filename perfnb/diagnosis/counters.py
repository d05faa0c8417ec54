"""Totals over a run's steps after the first: collector pauses, page faults and CPU time."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import Any

import torch

from perfnb.diagnosis import usage
from perfnb.diagnosis.patches import never_compiled
from perfnb.profiling.cores import available_cores

_LONGEST_KEPT = 2


class Counters:
    def __init__(self, phase: Callable[[], str]) -> None:
        self._phase = phase
        self._collection_began = 0.0
        self.restart()

    def __enter__(self) -> Counters:
        gc.callbacks.append(self.on_collection)
        return self

    def __exit__(self, *_: object) -> None:
        if self.on_collection in gc.callbacks:
            gc.callbacks.remove(self.on_collection)

    def restart(self) -> None:
        self._gc: dict[str, Any] = {"seconds": 0.0, "count": 0, "full": 0, "longest": []}
        self._began, self._used = time.perf_counter(), usage.of_thread()
        self._faults = usage.process_faults()

    @never_compiled
    def on_collection(self, when: str, about: dict[str, int]) -> None:
        now = time.perf_counter()
        if when == "start":
            self._collection_began = now
        elif self._collection_began and self._phase() != "perfnb":
            pause, totals = now - self._collection_began, self._gc
            totals["seconds"] += pause
            totals["count"] += 1
            totals["full"] += about["generation"] == 2
            totals["longest"] = sorted([*totals["longest"], pause])[-_LONGEST_KEPT:]

    def facts(self) -> dict[str, Any]:
        used = usage.of_thread().since(self._used)
        return {
            "gc": dict(self._gc),
            "thread": {
                "wall": time.perf_counter() - self._began,
                "cpu": used.cpu,
                "system": used.system,
                "faults": used.faults,
            },
            "faults": usage.process_faults() - self._faults,
            "threads": torch.get_num_threads(),
            "cores": available_cores(),
        }
