"""The torch interface of max-pool."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.kernels import backends, usage
from perfnb.kernels.layouts import dense, is_packed, new
from perfnb.kernels.pool.window import Pooling, pooled_shape, window_for


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`, with the same values, indices and gradients.

    Padding never wins, NaN spreads, and the first of equal values takes the gradient.
    """
    pooling = Pooling(kernel_size, stride, padding, dilation, ceil_mode)
    why = refusal(input, pooling)
    usage.count("max_pool2d", input, "torch" if why else "numba", why or "called directly")
    if why:
        arguments: list[Any] = [*pooling, return_indices]
        return F.max_pool2d(input, *arguments)
    return with_kernels(input, pooling, return_indices)


def refusal(x: Tensor, pooling: Pooling) -> str | None:
    if why := backends.refusal(x):
        return why
    window = window_for(pooling, x.shape) if x.ndim in (3, 4) else None
    if window is None or math.prod(x.shape[:-2]) * window[4] * window[9] > backends.MAX_ELEMENTS:
        return "there is no kernel for this shape and window"
    return None


def with_torch(x: Tensor, pooling: Pooling) -> Any:
    return F.max_pool2d(x, *pooling)


def with_kernels(x: Tensor, pooling: Pooling, return_indices: bool = False) -> Any:
    batch = x if x.ndim == 4 else x[None]
    track = return_indices or (x.requires_grad and torch.is_grad_enabled())
    out, places = _forward(dense(batch, is_packed(batch)), window_for(pooling, x.shape), track)
    if x.ndim == 3:
        out, places = out[0], places[0] if track else places
    return (out, places.long()) if return_indices else out


@torch.library.custom_op("perfnb::max_pool2d", mutates_args=())
def _forward(x: Tensor, window: list[int], track: bool) -> tuple[Tensor, Tensor]:
    x, kernels = dense(x, is_packed(x)), backends.backend("pool", x)
    if track:
        return kernels.winners(x, window)
    return kernels.maxima(x, window), x.new_empty(0, dtype=torch.int32)


@_forward.register_fake
def _(x: Tensor, window: list[int], track: bool) -> tuple[Tensor, Tensor]:
    shape = pooled_shape(x.shape, window)
    return new(x, shape), new(x, shape, torch.int32) if track else x.new_empty(0, dtype=torch.int32)


@torch.library.custom_op("perfnb::max_pool2d_backward", mutates_args=())
def _backward(
    grad: Tensor, places: Tensor, shape: list[int], packed: bool, window: list[int]
) -> Tensor:
    dx = new(grad, shape, packed=packed)
    backends.backend("pool", dx).scatter(dense(grad, packed), dense(places, packed), window, dx)
    return dx


@_backward.register_fake
def _(grad: Tensor, places: Tensor, shape: list[int], packed: bool, window: list[int]) -> Tensor:
    return new(grad, shape, packed=packed)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    x, window, _ = inputs
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)
    ctx.arguments = list(x.shape), is_packed(x), window


def _gradient(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, None, None]:
    (places,), shape = ctx.saved_tensors, ctx.arguments[0]
    if grad is None:
        return None, None, None
    if not torch.is_grad_enabled():
        return _backward(grad, places, *ctx.arguments), None, None
    usage.count("max_pool2d backward", grad, "torch", "double backward")
    zeros = grad.new_zeros(shape).flatten(2)
    return zeros.scatter_add(2, places.flatten(2).long(), grad.flatten(2)).view(shape), None, None


_forward.register_autograd(_gradient, setup_context=_remember)
