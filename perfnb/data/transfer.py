"""Moves batches to a device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.data.trees import leaves, map_tensors
from perfnb.memory.cache import ArrayCache


class Transfer:
    """`send` runs where a batch is loaded, and `receive` where it is used."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        if self.device is None:
            return sent
        return map_tensors(sent, lambda tensor: tensor.to(self.device))


class CudaTransfer(Transfer):
    """Stages through pinned memory and copies on a side stream, while the last step still runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._staging = ArrayCache(pinned=True)

    def send(self, batch: Any) -> Any:
        with torch.cuda.device(self.device):  # the current device is per thread
            # The source may still be writing its GPU tensors on this thread's stream.
            if any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in leaves(batch)):
                self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                return map_tensors(batch, self._copy), self._stream.record_event()

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_pinned():
            # Allocate on the side stream, so that the cache cannot reuse the buffer mid-copy.
            strides = torch.empty_like(tensor, device="meta").stride()  # the strides of .to()
            staging = self._staging.empty(tensor.numel(), tensor.dtype)
            tensor = staging.as_strided(tensor.shape, strides).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def receive(self, sent: Any) -> Any:
        batch, copied = sent
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)

        def keep(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                # Otherwise the side stream could reuse this memory while the step reads it.
                tensor.record_stream(stream)
            return tensor

        # The same walk as in `send`, which leaves a PackedSequence's batch sizes on the CPU.
        return map_tensors(batch, keep)


def transfer_to(device: torch.device | None) -> Transfer:
    return CudaTransfer(device) if device and device.type == "cuda" else Transfer(device)
