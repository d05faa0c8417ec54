"""The torch interface of dropout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import backends


def _is_dense(x: Tensor) -> bool:
    """Whether the elements fill their memory, in any order of the axes."""
    return x.is_contiguous() or torch.empty_like(x, device="meta").stride() == x.stride()


def refusal(x: Tensor) -> str | None:
    if not x.is_cpu:
        return "the kernel is for the CPU"
    if why := backends.refusal(x, dtypes=(torch.float32,)):
        return why
    return None if _is_dense(x) else "there is no kernel for this layout"


def noise(mask: Tensor, p: float) -> Tensor:
    """What torch's dropout multiplies by."""
    return mask.float().div_(1 - p)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, generator: torch.Generator) -> Tensor:
        kernels = backends.module("dropout.cpu")
        mask = kernels.draw(x.numel(), 1 - p, generator).as_strided(x.shape, x.stride())
        ctx.save_for_backward(mask)
        ctx.p = p
        return kernels.apply(x, mask, 1 - p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        if backends.needs_torch(grad) or grad.stride() != mask.stride():
            return grad * noise(mask, ctx.p), None, None
        return backends.module("dropout.cpu").apply(grad, mask, 1 - ctx.p), None, None


def with_kernels(
    x: Tensor, p: float, generator: torch.Generator = torch.default_generator
) -> Tensor:
    """For 0 < p < 1."""
    return _Dropout.apply(x, p, generator)
