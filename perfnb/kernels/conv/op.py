"""The torch interface of the convolutions. Each method has `forward` and `backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfnb.kernels import backends
from perfnb.kernels.layouts import suggests_packed

Pair = tuple[int, int]
METHODS = ("winograd", "depthwise", "direct")


class Geometry(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def output_shape(self, shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape[2:], weight_shape[2:], *self[:3], strict=True)
        sides = ((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes)
        return shape[0], weight_shape[0], *sides

    def backward_in_torch(self, grad: Tensor, x: Tensor, weight: Tensor, needed: Any) -> Any:
        if not any(needed):
            return None, None, None
        rest = *self[:3], False, [0, 0], self.groups, needed
        return torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *rest)


def geometry_of(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any) -> Any:
    """Return `conv2d`'s arguments as a `Geometry`, or None if they have no such form."""
    stride, dilation = _pair(stride, 1), _pair(dilation, 1)
    if stride is None or dilation is None or type(groups) is not int or weight.ndim != 4:
        return None
    if padding == "same" and stride == (1, 1):
        spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        padding = None if any(span % 2 for span in spans) else [span // 2 for span in spans]
    padding = _pair(0 if padding == "valid" else padding, 0)
    return None if padding is None else Geometry(stride, padding, dilation, groups)


def _pair(given: Any, least: int) -> Any:
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    is_pair = len(values) in (1, 2) and all(type(v) is int and v >= least for v in values)
    return (values[0], values[-1]) if is_pair else None


def method_for(weight_shape: Sequence[int], geometry: Geometry) -> str | None:
    outputs, inputs, *size = weight_shape
    if geometry.groups > 1:
        return "depthwise" if inputs == 1 and outputs == geometry.groups else None
    if geometry.dilation != (1, 1) or size == [1, 1]:
        return None
    # With few channels, the transforms cost more than they save.
    is_wide = min(inputs, outputs) >= 16
    return "winograd" if size == [3, 3] and geometry.stride == (1, 1) and is_wide else "direct"


def refusal(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> str | None:
    if why := backends.cpu_refusal(x, weight, bias):
        return why
    if (
        x.ndim != 4
        or x.shape[1] != weight.shape[1] * geometry.groups
        or min(geometry.output_shape(x.shape, weight.shape)) < 1
        or (bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()))
    ):
        return "there is no kernel for these arguments"
    return None


def with_torch(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return torch.conv2d(x, weight, bias, *geometry)


class _Convolution(torch.autograd.Function):
    """The kernels take channels-last. Other inputs are copied, and the results copied back."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, method: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.method = geometry, method
        ctx.packed = suggests_packed(x) or suggests_packed(weight)
        in_layout = backends.module("conv.transposing").in_layout
        out = backends.module(f"conv.{method}").forward(in_layout(x, True), weight, bias, geometry)
        return in_layout(out, ctx.packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if backends.needs_torch(grad):
            dx, d_weight, d_bias = ctx.geometry.backward_in_torch(grad, x, weight, needed)
            is_plain = needed[1] and weight.is_contiguous()
            return dx, d_weight.contiguous() if is_plain else d_weight, d_bias, None, None
        in_layout = backends.module("conv.transposing").in_layout
        dx, d_weight = backends.module(f"conv.{ctx.method}").backward(
            in_layout(grad, True), in_layout(x, True), weight, ctx.geometry, needed
        )
        if needed[1] and d_weight.stride() != weight.stride():
            d_weight = torch.empty_like(weight).copy_(d_weight)
        return (
            in_layout(dx, ctx.packed) if needed[0] else None,
            d_weight if needed[1] else None,
            grad.sum((0, 2, 3)) if needed[2] else None,
            None,
            None,
        )


def with_kernels(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, method: str
) -> Tensor:
    return _Convolution.apply(x, weight, bias, geometry, method)
