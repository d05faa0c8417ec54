"""Converts activations to and from channels-last at run time, and restores gradients' layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import backends


def refusal(x: Tensor) -> str | None:
    """Return why this input cannot be converted to channels-last, or None if it can."""
    if not (x.is_cpu or x.is_cuda):
        return f"it is not used on {x.device.type} devices"
    if x.dtype not in (torch.uint8, *backends.FLOATS, *([torch.float16] if x.is_cuda else [])):
        return f"it is not used for {x.dtype}"
    return backends.why_not_ordinary(x) if x.numel() else "the input is empty"


def _is_plain(t: Any) -> bool:
    return (
        isinstance(t, Tensor) and t.ndim == 4 and t.is_contiguous() and t.stride(1) >= t.stride(2)
    )


def are_plain(x: Any, weight: Tensor) -> bool:
    """Whether convolving these without conversion would give a contiguous (NCHW) result."""
    return _is_plain(x) and _is_plain(weight)


class _PlainGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, convert: bool) -> Tensor:
        # Not .contiguous(), which leaves the strides of a single channel as they are.
        return t.to(memory_format=torch.channels_last) if convert else t.view_as(t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.contiguous(), None


def enter(x: Tensor, plain: bool) -> Tensor:
    return _PlainGradient.apply(x, True) if plain else x


def with_plain_gradient(weight: Tensor) -> Tensor:
    needed = weight.requires_grad and torch.is_grad_enabled() and _is_plain(weight)
    needed = needed and weight.shape[2:] != (1, 1)  # 1×1 filters are the same in both layouts
    return _PlainGradient.apply(weight, False) if needed else weight


def leave(x: Any, *plain: bool) -> Any:
    changed = any(plain) and isinstance(x, Tensor) and x.ndim == 4 and x.stride(1) < x.stride(2)
    return x.clone(memory_format=torch.contiguous_format) if changed else x
