"""What the recorder needs from torch."""

from __future__ import annotations

from typing import Any

import torch


def describe_device(device: torch.device) -> dict[str, Any]:
    """A CUDA device goes by its product name, and any other by its type, such as `mps`."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"device": name, "threads": torch.get_num_threads()}


def record_event(device: torch.device | None = None) -> torch.cuda.Event:
    """A timing event on the current stream of a device, by default the current one."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event
