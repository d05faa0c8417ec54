"""The torch face of crop-flip-normalise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.errors import PerfnbError, whole_number
from perfnb.kernels.crop.reference import crop_with_torch
from perfnb.memory.cache import new_images


def crop_flip_normalize(
    images: Tensor,
    size: int | tuple[int, int],
    top: int | Sequence[int] | Tensor = 0,
    left: int | Sequence[int] | Tensor = 0,
    flip: bool | Sequence[bool] | Tensor = False,
    mean: float | Sequence[float] | Tensor = 0.0,
    std: float | Sequence[float] | Tensor = 1.0,
    *,
    channels_last: bool = False,
) -> Tensor:
    """`(flip(images[n, :, top:top + height, left:left + width]) - mean) / std`, as float32.

    `images` is N×C×H×W in either layout; pass decoded N×H×W×C pixels as `.permute(0, 3, 1, 2)`.
    `top`, `left` and `flip` (left to right) are one value or one per image; `mean` and `std` are
    one value or one per channel, in the images' own units. Pixels outside an image count as 0.
    uint8 and float32 on the CPU run in Numba, with the same bits as torch gives.
    """
    if not isinstance(images, Tensor) or images.ndim != 4 or 0 in images.shape[1:]:
        raise PerfnbError("images must be an N×C×H×W tensor; convert or reshape them first.")
    sizes = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sizes) != 2:
        raise PerfnbError(f"size is {size!r}; give one number or (height, width).")
    height, width = (whole_number("size", extent) for extent in sizes)
    n, c = images.shape[:2]
    columns = [
        _spread(name, value, n, "image", torch.int64)
        for name, value in (("top", top), ("left", left), ("flip", flip))
    ]
    boxes = torch.stack([torch.arange(n, device="cpu"), *columns], 1)
    boxes[:, 1:3].clamp_(-(2**31), 2**31)  # as far outside as any, and offsets cannot overflow
    mean = _spread("mean", mean, c, "channel", torch.float32)
    std = _spread("std", std, c, "channel", torch.float32)
    return crop_boxes(images, (height, width), boxes, mean, std, channels_last)


def _spread(name: str, value: Any, count: int, unit: str, dtype: torch.dtype) -> Tensor:
    values = torch.as_tensor(value, device="cpu").detach().reshape(-1)
    if len(values) not in (1, count):
        raise PerfnbError(
            f"{name} has {len(values)} values; give one, or one per {unit} ({count})."
        )
    if dtype == torch.int64 and values.is_floating_point() and len(values):
        raise PerfnbError(f"{name} holds fractions; give whole numbers.")
    return values.to(dtype).expand(count)


def crop_boxes(
    images: Tensor,
    size: tuple[int, int],
    boxes: Tensor,
    mean: Tensor,
    std: Tensor,
    channels_last: bool,
) -> Tensor:
    """The op on checked arguments. `boxes` has a row (image, top, left, flip) per crop."""
    if (
        not images.is_cpu
        or images.dtype not in (torch.uint8, torch.float32)
        or images.requires_grad
    ):
        out = crop_with_torch(images, size, boxes, mean, std)
        return out.contiguous(memory_format=torch.channels_last) if channels_last else out
    from perfnb.kernels.crop import cpu
    from perfnb.kernels.jit import launch, task_count

    _, c, h, w = images.shape
    packed = c > 1 and images.is_contiguous(memory_format=torch.channels_last)
    source = images.permute(0, 2, 3, 1) if packed else images.contiguous()
    out = new_images(len(boxes), c, *size, channels_last)
    along_row = np.tile if channels_last else np.repeat
    launch(
        cpu.crop,
        cpu.crop_threaded,
        task_count(len(boxes) * size[0]),
        out.numel(),
        source.numpy().reshape(-1),
        np.array([c, h, w, *size, packed, channels_last], np.int64),
        boxes.numpy(),
        along_row(mean.numpy(), size[1]),
        along_row(std.numpy(), size[1]),
        (out.permute(0, 2, 3, 1) if channels_last else out).numpy().reshape(-1),
    )
    return out
