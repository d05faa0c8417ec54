"""What the recorder needs from torch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from perfnb.recording.recorder import Recorder


def describe_device(device: torch.device) -> dict[str, Any]:
    """A CUDA device goes by its product name, and any other by its type, such as `mps`."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"device": name, "threads": torch.get_num_threads()}


def record_event(device: torch.device | None = None) -> torch.cuda.Event:
    """A timing event on the current stream of a device, by default the current one."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, during which the device must be left alone."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def use_device(recorder: Recorder, device: torch.device) -> None:
    """Tell the recorder where the model is. On CUDA, the caller also has events to set up."""
    if device.type == "cpu":
        return
    recorder.device = device
    if device.type == "cuda":
        from perfnb.recording.gpu_gauge import GpuGauge

        recorder.gauges.append(GpuGauge(device))
        return
    if getattr(torch.accelerator.current_accelerator(), "type", None) == device.type:
        recorder.wait_for_device = partial(torch.accelerator.synchronize, device)
    recorder.note(
        "GPU",
        f"perfnb cannot see the work on {device.type}, so the phases are the host's time. A phase "
        "that waits for the device includes the work that earlier phases queued.",
    )
