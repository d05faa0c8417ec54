"""The fused block on the CPU: passes over the input, and torch ops on the per-channel vectors.

`autograd` describes the three functions, which `cuda` also has.
"""

from __future__ import annotations

import torch
from torch import Tensor

from perfnb.kernels import backends
from perfnb.kernels.layouts import is_packed
from perfnb.kernels.norm import cpu_loops, running
from perfnb.kernels.norm.formulas import SPREAD_ONLY
from perfnb.kernels.pool.window import is_plain_2x2


def _in_one_pass(x: Tensor, window: list[int]) -> bool:
    """Whether `norm_pool` has kernels for this case. They keep no places."""
    return is_packed(x) and is_plain_2x2(x.shape, window)


def _terms(
    stats: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The table of `cpu_loops`, with offset and slope 0, and 1 / deviation."""
    mean, var = stats.float()
    inv_std = (var + eps).rsqrt_()
    zeros = torch.zeros_like(inv_std)
    scale = inv_std if weight is None else inv_std * weight
    shift = zeros if bias is None else bias.float()
    return torch.stack([mean, scale, shift, zeros, zeros]), inv_std


def measure(
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    window: list[int],
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    stats, winners, places = None, x.new_empty(0), x.new_empty(0, dtype=torch.int32)
    if window:
        sign = (
            x.new_ones(x.shape[1], dtype=torch.float32) if weight is None else weight.sign().float()
        )
        if _in_one_pass(x, window):
            winners, stats = backends.backend("norm_pool", x).scan(x, sign)
        else:
            winners, places = backends.backend("pool", x).winners(x, window, sign)
    if not training:
        return x.new_empty(0, dtype=torch.float32), winners, places
    stats = cpu_loops.moments(x) if stats is None else stats
    running.update(running_mean, running_var, momentum, x, stats[0], stats[1])
    return stats, winners, places


def normalize(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    eps: float,
    activation: int,
) -> Tensor:
    return cpu_loops.normalize(source, _terms(stats, weight, bias, eps)[0], activation)


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    source: Tensor,
    places: Tensor,
    eps: float,
    activation: int,
    window: list[int],
    training: bool,
    need_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    terms, inv_std = _terms(stats, weight, bias, eps)
    total, moment = cpu_loops.gradient_sums(grad, source, terms, activation)
    d_weight = moment * inv_std
    d_affine = (
        d_weight if weight is None else d_weight.to(weight.dtype),
        total.clone() if bias is None else total.to(bias.dtype, copy=True),
    )
    if not need_dx:
        return x.new_empty(0), *d_affine
    general_pool = bool(window) and not _in_one_pass(x, window)
    direct = cpu_loops.input_gradient(grad, source, terms, activation) if general_pool else None
    if training:
        share = terms[1] * (-x.shape[1] / x.numel())
        terms[3], terms[4] = share * total, share * d_weight * inv_std
    if direct is not None:
        dx = cpu_loops.input_gradient(x, x, terms, SPREAD_ONLY)
        backends.backend("pool", x).scatter(direct, places, window, dx, add=True)
    elif window:
        dx = backends.backend("norm_pool", x).input_gradient(grad, x, terms, activation)
    else:
        dx = cpu_loops.input_gradient(grad, x, terms, activation)
    return dx, *d_affine
