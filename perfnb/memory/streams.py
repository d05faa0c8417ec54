"""Device checks, and the allocator behind `ArrayCache`. Tests replace it with a fake device."""

from __future__ import annotations

from typing import Any

import torch

from perfnb.errors import PerfnbError


def checked_device(device: Any) -> torch.device:
    """Resolve `device` to the CPU, or to an existing CUDA device with its index."""
    if isinstance(device, str) and device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise PerfnbError(f"device is {device!r}; use 'cpu', 'cuda' or 'cuda:N'.")
    if found.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (found.index or 0) >= count:
        raise PerfnbError(f"device is '{found}', but torch sees {count} CUDA devices; use 'cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


class Allocator:
    """Allocates CPU, pinned or CUDA buffers, and tells which streams will use a new one."""

    def __init__(self, device: str | torch.device, pinned: bool) -> None:
        self.device, self.pinned = checked_device(device), pinned
        if pinned and (self.device.type != "cpu" or not torch.cuda.is_available()):
            raise PerfnbError(
                "pinned needs device='cpu' on a machine with a CUDA device; leave it out."
            )

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device, pin_memory=self.pinned)

    def streams(self) -> list[Any]:
        if self.pinned:
            return [torch.cuda.current_stream()]
        return [] if self.device.type == "cpu" else [torch.cuda.current_stream(self.device)]
