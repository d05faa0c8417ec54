"""The two layouts that kernels read: contiguous (NCHW), and packed (channels-last)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from perfnb.memory import heap
from perfnb.memory.cache import new_tensor

_LEAST_CACHED = 1 << 18


def suggests_packed(x: Tensor) -> bool:
    """Whether torch takes these images for channels-last, by its own rule for odd strides."""
    strides, shape = x.stride(), x.shape
    least = strides[1]
    for axis in (1, 3, 2, 0):
        if not least or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def is_packed(x: Tensor) -> bool:
    """Whether torch would give a channels-last result for `x`, and that differs from NCHW."""
    return x.ndim == 4 and not x.is_contiguous() and (is_dense(x, True) or suggests_packed(x))


def is_dense(x: Tensor, packed: bool) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last if packed else torch.contiguous_format)


def dense(x: Tensor, packed: bool) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if packed else torch.contiguous_format)


def flat(x: Tensor) -> Tensor:
    """A dense tensor's elements in memory order. NumPy has no bfloat16, so that becomes uint16."""
    values = x.detach().as_strided((x.numel(),), (1,))
    return values.view(torch.uint16) if x.dtype == torch.bfloat16 else values


def new(
    like: Tensor,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    packed: bool | None = None,
    is_batch: bool = False,
) -> Tensor:
    """An uninitialised tensor on `like`'s device, by default with its shape, dtype and layout."""
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    packed = is_packed(like) if packed is None else packed
    # On CUDA torch's allocator is already a cache, and one that knows about streams. On the CPU,
    # malloc hands out memory that was freed lately, and so is still in the processor's cache.
    is_ordinary = like.is_cpu and type(like) is Tensor
    if not (
        is_ordinary and (is_batch or (math.prod(shape) >= _LEAST_CACHED and not heap.possible()))
    ):
        layout = torch.channels_last if packed else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)
    out = new_tensor((shape[0], *shape[2:], shape[1]) if packed else shape, dtype)
    return out.permute(0, 3, 1, 2).detach() if packed else out


def inner_size(x: Tensor) -> int:
    """Return how many consecutive elements belong to one channel: 1 for channels-last."""
    return 1 if is_packed(x) else x.numel() // (x.shape[0] * x.shape[1])
