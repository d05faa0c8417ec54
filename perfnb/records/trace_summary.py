"""What a run keeps of a torch.profiler trace: a few kilobytes, however large the trace was."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

IDLE_CAUSES = ("input", "launch", "sync", "transfer", "other", "queued")
"""Why a GPU had nothing to run. docs/gpu.md defines them."""
BUSY = 0.9
"""A GPU that works for this share of the time counts as busy, and the host as fast enough."""
GPU_KERNEL_COLUMNS = ("name", "count", "seconds", "share")


@dataclass
class TraceSummary:
    """Times are in seconds, summed over the traced steps. With several GPUs they are the mean."""

    steps: int = 0
    """0 if the trace has no steps to tell apart."""
    first_step: int = 0
    """The run's number for the first of them."""
    window: float = 0.0
    gpus: dict[str, float] = field(default_factory=dict)
    """The busy share of each GPU that was used, by its number. Empty for a trace of a CPU."""
    hardware: dict[str, Any] = field(default_factory=dict)
    """What is known of `capability`, `multiprocessors`, `memory_bytes`, `is_amd`, `world_size`."""
    peak_memory_bytes: float | None = None
    busy: float = 0.0
    idle: dict[str, float] = field(default_factory=dict)
    """By IDLE_CAUSES. With `busy`, these sum to `window`."""
    work: float = 0.0
    """How long the GPU ran what these steps launched. It exceeds `busy` if the host ran ahead."""
    slack: float = 0.0
    """How much of the GPU's work the host waited for, or had left behind when the steps ended."""
    waits: dict[str, float] = field(default_factory=dict)
    """How long the host was blocked in a `sync` or a `transfer`, whether or not that cost time."""
    places: dict[str, str] = field(default_factory=dict)
    """The host code that had the most of `sync`, `transfer` and `other`, if known."""
    parts: dict[str, float] = field(default_factory=dict)
    """Parts of `busy`, none of which overlap: `communication` and `upload` while no other kernel
    ran, `unfilled` (the multiprocessors that small kernels left empty), and matrix products and
    convolutions in `float32`, `tf32` and `half` precision."""
    communication: float = 0.0
    """All time in collectives, hidden or not."""
    upload_bytes: float = 0.0
    is_pageable: bool = False
    """Whether most of the upload time was from memory that is not pinned."""
    has_workers: bool | None = None
    """Whether the DataLoader has worker processes. None if the trace shows no DataLoader."""
    launches: int = 0
    kernel_count: int = 0
    has_graphs: bool = False
    """Whether CUDA graphs launched most of the kernels."""
    optimizer_launches: int = 0
    kernels: list[dict[str, Any]] = field(default_factory=list)
    """GPU_KERNEL_COLUMNS of the longest kernels and copies."""
    picture: dict[str, Any] = field(default_factory=dict)
    """The first `seconds` of the window, the `edges` of the steps in it, and `lanes`. A lane maps
    each activity to the percentage that it takes of each of the picture's columns."""

    def shares(self) -> dict[str, float]:
        """`busy` and each idle cause, as shares of the window. Empty without a GPU."""
        if not (self.gpus and self.window):
            return {}
        seconds = {"busy": self.busy} | {cause: self.idle.get(cause, 0.0) for cause in IDLE_CAUSES}
        return {name: value / self.window for name, value in seconds.items()}

    def figures(self) -> dict[str, float]:
        """The shares, and then what else the trace tells of the GPU."""
        if not (shares := self.shares()):
            return {}
        more = {
            "communication": self.parts.get("communication", 0.0) / self.window,
            "peak_memory_bytes": self.peak_memory_bytes,
            "total_memory_bytes": self.hardware.get("memory_bytes"),
        }
        return shares | {name: value for name, value in more.items() if value}
