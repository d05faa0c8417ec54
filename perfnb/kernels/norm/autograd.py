"""Batch norm as torch ops, with or without an activation and a max-pool after it.

Batch norm and ReLU are monotonic in each channel, rising or falling with the sign of its weight. So
a pool can pick its winners from the raw input, before the statistics are known, and only the
winners are normalised. Backward, only they carry a gradient of their own.

These are `torch.library` ops so that `torch.compile` can keep them in a graph. An op that has a
gradient may not change its arguments, so `measure` updates the running statistics and `normalize`
has the gradient. The update must come first: activation checkpointing abandons its second run once
tensors are saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.kernels import backends, usage
from perfnb.kernels.layouts import dense, is_packed, new
from perfnb.kernels.norm.formulas import ACTIVATIONS
from perfnb.kernels.pool.window import is_plain_2x2, pooled_shape


def _measure(
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    window: list[int],
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's mean and variance, and the pool's winners and their places; empty if unneeded."""
    return backends.backend("norm", x).measure(
        dense(x, is_packed(x)), weight, running_mean, running_var, momentum, window, training
    )


measure = torch.library.custom_op(
    "perfnb::batch_norm_measure", _measure, mutates_args=("running_mean", "running_var")
)


@measure.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    window, training = rest[-2:]
    stats = x.new_empty((2, x.shape[1]) if training else 0, dtype=torch.float32)
    winners, places = x.new_empty(0), x.new_empty(0, dtype=torch.int32)
    if window:
        winners = new(x, pooled_shape(x.shape, window))
        if not (
            backends.device_kind(x) == "cpu" and is_packed(x) and is_plain_2x2(x.shape, window)
        ):
            places = new(x, winners.shape, torch.int32)
    return stats, winners, places


def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    winners: Tensor,
    places: Tensor,
    eps: float,
    activation: str,
    window: list[int],
    training: bool,
) -> Tensor:
    """The output. Its gradient also covers the way through `measure`."""
    source = winners if window else x
    return backends.backend("norm", x).normalize(
        dense(source, is_packed(source)), weight, bias, stats, eps, ACTIVATIONS[activation].code
    )


normalize = torch.library.custom_op("perfnb::batch_norm", _normalize, mutates_args=())


@normalize.register_fake
def _(x: Tensor, weight: Any, bias: Any, stats: Any, winners: Tensor, *rest: Any) -> Tensor:
    return new(winners if rest[-2] else x)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    winners: Tensor,
    places: Tensor,
    eps: float,
    activation: str,
    window: list[int],
    training: bool,
    need_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    packed = is_packed(x)
    x, grad = dense(x, packed), dense(grad, packed)
    source = dense(winners, packed) if window else x
    places = dense(places, packed) if places.numel() else places
    options = eps, ACTIVATIONS[activation].code, window, training, need_dx
    return backends.backend("norm", x).backward(
        grad, x, weight, bias, stats, source, places, *options
    )


backward = torch.library.custom_op("perfnb::batch_norm_backward", _backward, mutates_args=())


@backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    dtypes = (torch.float32 if t is None else t.dtype for t in (weight, bias))
    d_weight, d_bias = (x.new_empty(x.shape[1], dtype=dtype) for dtype in dtypes)
    return new(x) if rest[-1] else x.new_empty(0), d_weight, d_bias


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def gradients(grad: Tensor, saved: Any, needed: Any, *options: Any) -> list[Tensor | None]:
    """Of the input, weight and bias. `saved` and `options` are the arguments of `normalize`."""
    if not any(needed):
        return [None] * 3
    if torch.is_grad_enabled():
        return _differentiable_gradients(grad, saved, needed, *options)
    run: Callable[..., Any] = _backward if _can_skip_dispatcher(grad) else backward
    found = run(grad, *saved, *options, needed[0])
    return [g if need else None for g, need in zip(found, needed, strict=True)]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *gradients(grad, ctx.saved_tensors, ctx.needs_input_grad[:3], *ctx.options), *[None] * 7


def _differentiable_gradients(
    grad: Tensor,
    saved: Any,
    needed: Any,
    eps: float,
    activation: str,
    window: list[int],
    training: bool,
) -> list[Any]:
    """For double backward: run the op again in torch, which can differentiate its gradient."""
    # Views, since the input may itself depend on the weight, if a layer is used twice.
    leaves: list[Any] = [None if t is None else t.view_as(t) for t in saved[:3]]
    (x, weight, bias), stats = leaves, saved[3]
    usage.count("batch_norm backward", x, "torch", "double backward")
    gain, shift = (None if t is None else t.float() for t in (weight, bias))
    mean, var = (None, None) if training else stats.float()
    out = F.batch_norm(x.float(), mean, var, gain, shift, training, 0.0, eps)
    out = ACTIVATIONS[activation].with_torch(out)
    if window:  # ceil_mode can only add windows at the far edges, which the slice drops again
        kernel, stride, padding, dilation, size = zip(window[:5], window[5:], strict=True)
        out = F.max_pool2d(out, kernel, stride, padding, dilation, True)[..., : size[0], : size[1]]
    inputs = [t for t, need in zip(leaves, needed, strict=True) if need]
    found = iter(torch.autograd.grad(out, inputs, grad.float(), create_graph=True))
    return [next(found) if need else None for need in needed]


normalize.register_autograd(_gradient, setup_context=_remember)


class _Normalize(torch.autograd.Function):
    """`normalize` without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _remember(ctx, inputs, None)
        return _normalize(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(ctx, grad)


def _can_skip_dispatcher(x: Tensor) -> bool:
    """Whether nothing is tracing this call. The dispatcher takes as long as a small kernel."""
    is_eager = not torch.compiler.is_compiling() and type(x) is Tensor
    return is_eager and not backends.needs_dispatcher(x)


def steps_for(x: Tensor) -> tuple[Callable[..., Any], Callable[..., Tensor]]:
    """Return `measure` and `normalize`, or quicker forms of them where those are safe."""
    return (_measure, _Normalize.apply) if _can_skip_dispatcher(x) else (measure, normalize)
