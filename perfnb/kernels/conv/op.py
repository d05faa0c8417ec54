"""Torch's convolution, with the gradients of its weight and bias from a kernel."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.kernels import backends
from perfnb.kernels.layouts import dense

LANES = 16


def refusal(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return "the kernel is for float32 on the CPU"
    if why := backends.refusal(x, weight, bias, dtypes=(torch.float32,)):
        return why
    if x.ndim != 4 or x.stride(1) != 1 or len(weight) % LANES:
        return f"the kernel needs channels-last input, and output channels in multiples of {LANES}"
    return None


def with_torch(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    return F.conv2d(x, weight, bias, stride, padding)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return with_torch(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        ours = needed[1] and not torch.is_grad_enabled()  # double backward is left to torch
        asked = [needed[0], False, False] if ours else needed
        found: list[Any] = [None] * 3
        if any(asked):
            rest = [1, 1], False, [0, 0], 1, asked
            found = list(
                torch.ops.aten.convolution_backward(
                    grad, x, weight, [len(weight)], *ctx.geometry, *rest
                )
            )
        if ours:
            kernels = backends.backend("conv", x)
            found[1:] = kernels.gradients(dense(grad, True), dense(x, True), weight, *ctx.geometry)
        if needed[1] and weight.is_contiguous():
            found[1] = found[1].contiguous()
        return (*(g if need else None for g, need in zip(found, needed, strict=True)), None, None)


def with_kernels(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
) -> Tensor:
    return _Convolution.apply(x, weight, bias, stride, padding)
