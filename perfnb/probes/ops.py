"""Times every operator in a few steps, through torch.profiler."""

from __future__ import annotations

import os
import statistics
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd import DeviceType

MAX_ROWS = 2000
_LOG_LEVEL = "KINETO_LOG_LEVEL"


class OwnProfiler(torch.profiler.profile):
    """A profiler that perfnb started, as opposed to the user's."""


def start_quietly(profiler: torch.profiler.profile) -> None:
    """Kineto prints a line at each start and stop, unless its first start finds this level."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        if _LOG_LEVEL not in os.environ:
            os.environ[_LOG_LEVEL] = "6"
            stack.callback(os.environ.pop, _LOG_LEVEL)
        profiler.start()


class OpProbe:
    def __init__(self, on_cuda: bool) -> None:
        self._on_cuda = on_cuda
        activities = [torch.profiler.ProfilerActivity.CPU]
        activities += [torch.profiler.ProfilerActivity.CUDA] * self._on_cuda
        self._profiler = OwnProfiler(activities=activities, record_shapes=True)
        start_quietly(self._profiler)

    @staticmethod
    def is_free() -> bool:
        return not torch.autograd._profiler_enabled()

    def stop(self) -> None:
        self._profiler.stop()

    def rows(self, min_time: float) -> list[dict[str, Any]]:
        """One row per name and shapes, largest total first. CUDA times are the device's."""
        calls: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for event in self._profiler.events() or ():
            if event.device_type != DeviceType.CPU or event.is_user_annotation:
                continue
            if event.name.startswith("autograd::engine"):  # each wraps a node of the same name
                continue
            times = event.cpu_time_total, event.self_cpu_time_total
            if self._on_cuda:
                times = event.device_time_total, event.self_device_time_total
            shapes = ", ".join(filter(None, map(_shape, event.input_shapes or ())))
            calls.setdefault((event.name, shapes), []).append((times[0] / 1e6, times[1] / 1e6))
        rows: list[dict[str, Any]] = []
        for (name, shapes), seen in calls.items():
            whole = [seconds for seconds, _ in seen]
            if (mean := statistics.fmean(whole)) >= min_time:
                rows.append(
                    {
                        "name": name,
                        "shapes": shapes,
                        "count": len(seen),
                        "total": sum(whole),
                        "own": sum(own for _, own in seen),
                        "mean": mean,
                        "spread": statistics.pstdev(whole),
                        "min": min(whole),
                        "max": max(whole),
                    }
                )
        return sorted(rows, key=lambda row: -row["total"])[:MAX_ROWS]


def _shape(sizes: list[Any]) -> str:
    if sizes and isinstance(sizes[0], list):
        return f"{len(sizes)} tensors"
    return "×".join(map(str, sizes))
