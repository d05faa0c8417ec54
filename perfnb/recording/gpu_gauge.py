"""A CUDA device's utilisation and memory. Reading them never waits for the device."""

from __future__ import annotations

from typing import Any

import pynvml
import torch


class GpuGauge:
    """Utilisation comes from NVML, so it covers every process on the GPU, and AMD's have none."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        properties = torch.cuda.get_device_properties(device)
        self._total = properties.total_memory
        self._peak_before = torch.cuda.max_memory_allocated(device)
        self._handle = _nvml_handle(properties)

    def __call__(self) -> dict[str, float]:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        allocated = stats["allocated_bytes"]["all"]
        values = {
            "gpu_memory_bytes": allocated["current"],
            "gpu_reserved_bytes": stats["reserved_bytes"]["all"]["current"],
            "gpu_total_bytes": self._total,
        }
        # The peak is the process's, and resetting it would spoil the user's own measurements.
        self._peak_before = min(self._peak_before, allocated["peak"])
        if allocated["peak"] > self._peak_before:
            values["gpu_peak_memory_bytes"] = allocated["peak"]
        if self._handle is not None:
            try:
                rates = pynvml.nvmlDeviceGetUtilizationRates(self._handle)
                values["gpu_utilization"] = rates.gpu / 100
            except pynvml.NVMLError:  # a MIG instance has no utilisation
                self._handle = None
        return values


def _nvml_handle(properties: Any) -> Any:
    """By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    except pynvml.NVMLError:
        return None
