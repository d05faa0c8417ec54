"""Batch norm, a residual add and perhaps a ReLU, in one pass. Only `accelerate` uses it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import backends
from perfnb.kernels.norm.autograd import gradients
from perfnb.kernels.norm.formulas import ACTIVATIONS

FUSED_ACTIVATIONS = ("identity", "relu")
"""Their gradients follow from the output, so the residual need not be kept."""


def fits(x: Tensor, residual: Any) -> bool:
    """Whether `residual` matches the dense tensor `x` element for element."""
    return (
        isinstance(residual, Tensor)
        and not backends.refusal(residual, x)
        and (residual.shape, residual.dtype, residual.stride()) == (x.shape, x.dtype, x.stride())
    )


class NormalizeAndAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Tensor, *rest: Any
    ) -> Tensor:
        stats, ctx.eps, activation, ctx.training = rest
        layer = weight, bias, stats, ctx.eps, ACTIVATIONS[activation].code
        out: Tensor = backends.backend("norm", x).normalize(x, *layer, residual)
        ctx.save_for_backward(x, weight, bias, stats, out if activation == "relu" else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, out), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if out is not None:
            grad = torch.ops.aten.threshold_backward(grad, out, 0)
        no_pool = grad.new_empty(0), grad.new_empty(0, dtype=torch.int32)
        found = gradients(grad, (*saved, *no_pool), needed, ctx.eps, "identity", [], ctx.training)
        return *found, grad, None, None, None, None
