"""The torch interface of crop-flip-normalise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfnb.errors import PerfnbError, one_of, whole_number
from perfnb.kernels import backends, usage
from perfnb.kernels.crop.reference import crop_with_torch
from perfnb.kernels.layouts import dense, is_packed, new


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
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`(flip(images[n, :, top:top + height, left:left + width]) - mean) / std`.

    `images` is N×C×H×W in either layout; pass decoded N×H×W×C pixels as `.permute(0, 3, 1, 2)`.
    `top`, `left` and `flip` (left to right) are one value or one per image; `mean` and `std` are
    one value or one per channel, in the images' own units. Pixels outside an image count as 0.
    The arithmetic is float32, with the same bits as torch gives, and `dtype` may be bfloat16.
    """
    if not isinstance(images, Tensor) or images.ndim != 4 or 0 in images.shape[1:]:
        raise PerfnbError("images must be an N×C×H×W tensor; convert or reshape them first.")
    one_of("dtype", dtype, backends.FLOATS)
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
    boxes[:, 1:3].clamp_(-(2**31), 2**31)  # so that offsets cannot overflow
    mean = _spread("mean", mean, c, "channel", torch.float32)
    std = _spread("std", std, c, "channel", torch.float32)
    return crop_boxes(images, (height, width), boxes, mean, std, channels_last, dtype)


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
    channels_last: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Crop without checking the arguments. `boxes` has a row (image, top, left, flip) per crop."""
    why = backends.refusal(images, dtypes=(torch.uint8, *backends.FLOATS))
    if images.requires_grad and torch.is_grad_enabled():
        why = "the images need a gradient"
    elif len(boxes) * images.shape[1] * size[0] * size[1] > backends.MAX_ELEMENTS:
        why = "the output has 2**31 elements or more"
    usage.count("crop_flip_normalize", images, "torch" if why else "numba", why or "it applies")
    if why:
        return dense(crop_with_torch(images, size, boxes, mean, std).to(dtype), channels_last)
    small = (t.to(images.device, non_blocking=True).contiguous() for t in (boxes, mean, std))
    return _crop(images, list(size), *small, channels_last, dtype)


def _output(
    images: Tensor,
    size: list[int],
    boxes: Tensor,
    mean: Tensor,
    std: Tensor,
    channels_last: bool,
    dtype: torch.dtype,
) -> Tensor:
    return new(images, (len(boxes), images.shape[1], *size), dtype, channels_last, True)


@torch.library.custom_op("perfnb::crop_flip_normalize", mutates_args=())
def _crop(
    images: Tensor,
    size: list[int],
    boxes: Tensor,
    mean: Tensor,
    std: Tensor,
    channels_last: bool,
    dtype: torch.dtype,
) -> Tensor:
    out = _output(images, size, boxes, mean, std, channels_last, dtype)
    source = dense(images, is_packed(images))
    backends.backend("crop", images).crop_into(out, source, boxes, mean, std)
    return out


_crop.register_fake(_output)
