"""Training-mode batch norm on channels-last CPU input, from torch ops alone.

In that layout torch adds up each channel in one float32 running sum, where for NCHW it uses
float64. On inputs far from zero or with flat backgrounds, gradients then lose two or three digits.
`Tensor.mean` sums pairwise, so it takes the statistics here, and torch's batch norm does the rest.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.kernels.layouts import dense

_OVER_PIXELS = (0, 2, 3)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    # Centring on the first image's mean keeps a large mean from cancelling the variance.
    pivot = x[:1].mean(_OVER_PIXELS, keepdim=True)
    centred = x - pivot
    shift = centred.mean(_OVER_PIXELS)
    var = centred.square_().mean(_OVER_PIXELS).addcmul_(shift, shift, value=-1)
    return shift.add_(pivot.view(-1)), var.clamp_(min=0)


class Normalize(torch.autograd.Function):
    """Normalises by the batch's `moments`. The backward pass also differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, (var + eps).rsqrt_())
        ctx.eps = eps
        return torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, inv_std), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        dx, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward.default(
            dense(grad, True), x, weight, None, None, mean, inv_std, True, ctx.eps, needed
        )
        if dx is not None:
            # Make each channel of dx sum to zero. The previous layer would multiply the rounding
            # error of torch's running sums by the mean of its own input.
            dx -= dx.mean(_OVER_PIXELS, keepdim=True)
        return dx, d_weight, d_bias, None, None, None
