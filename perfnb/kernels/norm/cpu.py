"""The fused block on the CPU: passes over the input, and arithmetic on per-channel vectors.

`autograd` describes the three functions, which `cuda` also has.
"""

from __future__ import annotations

import torch
from torch import Tensor

from perfnb.kernels import backends
from perfnb.kernels.layouts import is_packed
from perfnb.kernels.norm import cpu_loops, cpu_terms
from perfnb.kernels.norm.formulas import SPREAD_ONLY
from perfnb.kernels.pool.window import is_plain_2x2


def _in_one_pass(x: Tensor, window: list[int]) -> bool:
    """Whether `norm_pool` has kernels for this case. They keep no places."""
    return is_packed(x) and is_plain_2x2(x.shape, window)


def measure(
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    window: list[int],
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    sums, winners, places = None, x.new_empty(0), x.new_empty(0, dtype=torch.int32)
    if window:
        sign = (
            x.new_ones(x.shape[1], dtype=torch.float32) if weight is None else weight.sign().float()
        )
        if _in_one_pass(x, window):
            winners, sums = backends.backend("norm_pool", x).scan(x, sign)
        else:
            winners, places = backends.backend("pool", x).winners(x, window, sign)
    if not training:
        return x.new_empty(0, dtype=torch.float32), winners, places
    sums = cpu_loops.moment_sums(x) if sums is None else sums
    return cpu_terms.statistics(x, sums, running_mean, running_var, momentum), winners, places


def normalize(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    eps: float,
    activation: int,
    residual: Tensor | None = None,
) -> Tensor:
    terms = cpu_terms.terms_for(source, stats, weight, bias, eps)
    return cpu_loops.normalize(source, terms, activation, residual)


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
    terms = cpu_terms.terms_for(source, stats, weight, bias, eps)
    sums = cpu_loops.gradient_sums(grad, source, terms, activation)
    general_pool = need_dx and bool(window) and not _in_one_pass(x, window)
    direct = cpu_loops.input_gradient(grad, source, terms, activation) if general_pool else None
    if window:  # a pooled map of one pixel counts as channels-last
        terms = cpu_terms.terms_for(x, stats, weight, bias, eps)
    found = zip(cpu_terms.gradients(x, sums, terms, training), (weight, bias), strict=True)
    d_weight, d_bias = (g if t is None or t.dtype is g.dtype else g.to(t.dtype) for g, t in found)
    if not need_dx:
        return x.new_empty(0), d_weight, d_bias
    if direct is not None:
        dx = cpu_loops.input_gradient(x, x, terms, SPREAD_ONLY)
        backends.backend("pool", x).scatter(direct, places, window, dx, add=True)
    elif window:
        dx = backends.backend("norm_pool", x).input_gradient(grad, x, terms, activation)
    else:
        dx = cpu_loops.input_gradient(grad, x, terms, activation)
    return dx, d_weight, d_bias
