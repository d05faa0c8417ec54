"""A linear layer with very many outputs, such as a language model's last. Backward is torch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import backends

FEWEST_OUTPUTS = 1 << 14
"""With fewer, torch's product is as fast."""


def refusal(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if why := backends.cpu_refusal(x, weight, bias):
        return why
    has_odd_bias = bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous())
    if x.ndim < 2 or x.shape[-1] != weight.shape[1] or has_odd_bias:
        return "there is no kernel for these arguments"
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needed = ctx.needs_input_grad
        ctx.save_for_backward(x if needed[1] else None, weight if needed[0] else None)
        return backends.module("matmul.cpu").linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad @ weight if needed[0] else None,
            grad.T @ x if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def with_kernels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x.flatten(0, -2).contiguous(), weight, bias).view(*x.shape[:-1], -1)
