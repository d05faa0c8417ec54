"""Batch norm's running statistics."""

from __future__ import annotations

import torch
from torch import Tensor


def untracked(running: Tensor | None) -> Tensor | None:
    """A view whose changes autograd does not see, as it does not see torch's own update.

    An earlier call of the same layer may have saved the tensor for its backward pass.
    """
    return running if running is None or torch.compiler.is_compiling() else running.data


def update(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    x: Tensor,
    mean: Tensor,
    var: Tensor,
) -> None:
    """Blend in the mean and the biased variance of `x`, with torch ops."""
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1]
        _blend(running_mean, mean, momentum)
        _blend(running_var, var * (count / (count - 1)), momentum)  # kept unbiased


def _blend(running: Tensor, new: Tensor, momentum: float) -> None:
    if running.dtype == torch.float32:
        running.mul_(1 - momentum).add_(new, alpha=momentum)
    else:  # round only once
        running.copy_(torch.add(running.float() * (1 - momentum), new, alpha=momentum))
