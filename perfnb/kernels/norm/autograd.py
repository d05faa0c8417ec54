"""Batch norm as torch ops, with or without a ReLU and a max-pool after it.

Batch norm and ReLU are monotonic in each channel, rising or falling with the sign of its weight. So
a pool can pick its winners from the raw input, before the statistics are known, and only the
winners are normalised. Backward, only they carry a gradient of their own.

These are `torch.library` ops so that `torch.compile` can keep them in a graph. Such an op may not
change its arguments, so the caller updates the running statistics between `measure` and
`normalize`. Not after: activation checkpointing abandons its second run once tensors are saved.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.kernels import backends, usage
from perfnb.kernels.layouts import dense, is_packed, new
from perfnb.kernels.norm.formulas import LINEAR, RELU, SPREAD_ONLY
from perfnb.kernels.pool.window import pooled_shape


def _in_one_pass(x: Tensor, window: list[int]) -> bool:
    """The CPU has its own kernels for the commonest case: packed, with a plain 2×2 pool."""
    return (
        backends.device_kind(x) == "cpu"
        and is_packed(x)
        and list(window) == [2, 2, 0, 1, x.shape[2] // 2, 2, 2, 0, 1, x.shape[3] // 2]
    )


def _terms(
    stats: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The table of `formulas`, with offset and slope 0, and 1 / deviation."""
    inv_std = (stats[1] + eps).rsqrt_()
    zeros = torch.zeros_like(inv_std)
    scale = inv_std if weight is None else inv_std * weight
    return torch.stack(
        [stats[0], scale, zeros if bias is None else bias.float(), zeros, zeros]
    ), inv_std


@torch.library.custom_op("perfnb::batch_norm_measure", mutates_args=())
def measure(
    x: Tensor, weight: Tensor | None, window: list[int], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's mean and variance, and the pool's winners and their places; empty if unneeded."""
    x, stats = dense(x, is_packed(x)), None
    winners, places = x.new_empty(0), x.new_empty(0, dtype=torch.int32)
    if window:
        sign = (
            x.new_ones(x.shape[1], dtype=torch.float32) if weight is None else weight.sign().float()
        )
        if _in_one_pass(x, window):
            winners, stats = backends.backend("norm_pool", x).scan(x, sign)
        else:
            winners, places = backends.backend("pool", x).winners(x, window, sign)
    if not training:
        stats = x.new_empty(0, dtype=torch.float32)
    return backends.backend("norm", x).moments(x) if stats is None else stats, winners, places


@measure.register_fake
def _(x: Tensor, weight: Any, window: list[int], training: bool) -> tuple[Tensor, Tensor, Tensor]:
    stats = x.new_empty((2, x.shape[1]) if training else 0, dtype=torch.float32)
    winners, places = x.new_empty(0), x.new_empty(0, dtype=torch.int32)
    if window:
        winners = new(x, pooled_shape(x.shape, window))
        places = places if _in_one_pass(x, window) else new(x, winners.shape, torch.int32)
    return stats, winners, places


@torch.library.custom_op("perfnb::batch_norm", mutates_args=())
def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    winners: Tensor,
    places: Tensor,
    eps: float,
    relu: bool,
    window: list[int],
    training: bool,
) -> Tensor:
    """The output. Its gradient also covers the way through `measure`."""
    source, (terms, _) = winners if window else x, _terms(stats, weight, bias, eps)
    mode = RELU if relu else LINEAR
    return backends.backend("norm", x).normalize(dense(source, is_packed(source)), terms, mode)


@normalize.register_fake
def _(x: Tensor, weight: Any, bias: Any, stats: Any, winners: Tensor, *rest: Any) -> Tensor:
    return new(winners if rest[-2] else x)


@torch.library.custom_op("perfnb::batch_norm_backward", mutates_args=())
def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    winners: Tensor,
    places: Tensor,
    eps: float,
    relu: bool,
    window: list[int],
    training: bool,
    need_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    packed, mode = is_packed(x), RELU if relu else LINEAR
    x, grad, norm = dense(x, packed), dense(grad, packed), backends.backend("norm", x)
    source = dense(winners, packed) if window else x
    terms, inv_std = _terms(stats, weight, bias, eps)
    total, moment = norm.gradient_sums(grad, source, terms, mode)
    d_weight, d_bias = moment * inv_std, total.clone()
    if not need_dx:
        return x.new_empty(0), d_weight, d_bias
    general_pool = bool(window) and not _in_one_pass(x, window)
    direct = norm.input_gradient(grad, source, terms, mode) if general_pool else None
    if training:
        share = terms[1] * (-x.shape[1] / x.numel())
        terms[3], terms[4] = share * total, share * d_weight * inv_std
    if direct is not None:
        dx = norm.input_gradient(x, x, terms, SPREAD_ONLY)
        backends.backend("pool", x).scatter(direct, dense(places, packed), window, dx, True)
    elif window:
        dx = backends.backend("norm_pool", x).input_gradient(grad, x, terms)
    else:
        dx = norm.input_gradient(grad, x, terms, mode)
    return dx, d_weight, d_bias


@_backward.register_fake
def _(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    d_weight, d_bias = (x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2))
    return new(x) if rest[-1] else x.new_empty(0), d_weight, d_bias


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
    if torch.is_grad_enabled():
        found = _differentiable_gradients(grad, saved, needed, *ctx.options)
    else:
        found = _backward(grad, *saved, *ctx.options, needed[0])
    grads = (
        g.to(t.dtype) if need else None for g, t, need in zip(found, saved[:3], needed, strict=True)
    )
    return (*grads, *[None] * 7)


def _differentiable_gradients(
    grad: Tensor, saved: Any, needed: Any, eps: float, relu: bool, window: list[int], training: bool
) -> list[Any]:
    """For double backward: run the op again in torch, which can differentiate its gradient."""
    x, weight, bias, stats = saved[:4]
    usage.count("batch_norm backward", x, "torch", "double backward")
    gain, shift = (None if t is None else t.float() for t in (weight, bias))
    mean, var = (None, None) if training else stats
    out = F.batch_norm(x.float(), mean, var, gain, shift, training, 0.0, eps)
    out = out.relu() if relu else out
    if window:  # ceil_mode can only add windows at the far edges, which the slice drops again
        kernel, stride, padding, dilation, size = zip(window[:5], window[5:], strict=True)
        out = F.max_pool2d(out, kernel, stride, padding, dilation, True)[..., : size[0], : size[1]]
    inputs = [t for t, need in zip(saved[:3], needed, strict=True) if need]
    found = iter(torch.autograd.grad(out, inputs, grad.float(), create_graph=True))
    return [next(found) if need else None for need in needed]


normalize.register_autograd(_gradient, setup_context=_remember)
