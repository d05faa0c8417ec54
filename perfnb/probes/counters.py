"""Totals from a run's first step to its last: collector pauses, page faults and CPU time."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable

import torch

from perfnb.probes import resource_usage
from perfnb.probes.patches import never_compiled
from perfnb.recording.cores import available_cores
from perfnb.records.facts import Facts, GcPauses

_LONGEST_KEPT = 2


class Counters:
    def __init__(self, phase: Callable[[], str], beats: Callable[[], int]) -> None:
        self._phase, self._beats, self._thread = phase, beats, threading.get_ident()
        self._collection_began = 0.0
        self.restart()

    def is_collecting(self) -> bool:
        return bool(self._collection_began)

    def __enter__(self) -> Counters:
        gc.callbacks.append(self.on_collection)
        return self

    def __exit__(self, *_: object) -> None:
        if self.on_collection in gc.callbacks:
            gc.callbacks.remove(self.on_collection)

    def restart(self) -> None:
        self._gc: GcPauses = {"seconds": 0.0, "count": 0, "full": 0, "longest": []}
        self._began, self._used = time.perf_counter(), resource_usage.of_thread()
        self._faults = resource_usage.process_faults()
        # Any step may turn out to be the last, so we keep a snapshot from soon after the latest.
        self._gc_at = 0, self._gc.copy()
        self._used_at: tuple[int, Facts] = 0, {}

    def notice(self) -> None:
        if self._beats() != self._used_at[0] and threading.get_ident() == self._thread:
            self._used_at = self._beats(), self._usage()

    @never_compiled
    def on_collection(self, when: str, about: dict[str, int]) -> None:
        now = time.perf_counter()
        if when == "start":
            self._collection_began = now
            return
        began, self._collection_began = self._collection_began, 0.0
        if began and self._phase() != "perfnb":
            pause, totals = now - began, self._gc
            if self._beats() != self._gc_at[0]:
                self._gc_at = self._beats(), totals.copy()
            totals["seconds"] += pause
            totals["count"] += 1
            totals["full"] += about["generation"] == 2
            totals["longest"] = sorted([*totals["longest"], pause])[-_LONGEST_KEPT:]

    def facts(self) -> Facts:
        last = self._beats() or None
        return {
            "gc": self._gc_at[1] if self._gc_at[0] == last else self._gc.copy(),
            **(self._used_at[1] if self._used_at[0] == last else self._usage()),
            "threads": torch.get_num_threads(),
            "cores": available_cores(),
        }

    def _usage(self) -> Facts:
        used = resource_usage.of_thread().since(self._used)
        return {
            "thread": {
                "wall": time.perf_counter() - self._began,
                "cpu": used.cpu,
                "system": used.system,
                "faults": used.faults,
            },
            "faults": resource_usage.process_faults() - self._faults,
        }
