"""A 1×1 convolution on channels-last images, as a matrix product with a row for each pixel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from perfnb.kernels.layouts import new
from perfnb.kernels.matmul.cpu import multiply


def _pixels(x: Tensor) -> Tensor:
    channels = x.shape[1]
    return x.as_strided((x.numel() // channels, channels), (channels, 1))


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    out = new(x, (len(x), len(weight), *x.shape[2:]), packed=True)
    return multiply(_pixels(x), weight.as_strided(weight.shape[1::-1], weight.stride()[1::-1]), bias, out)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, needed: Any
) -> tuple[Tensor | None, Tensor | None]:
    dx = d_weight = None
    if needed[1]:
        d_weight = multiply(_pixels(grad).T, _pixels(x)).view(weight.shape)
    if needed[0]:
        dx = multiply(_pixels(grad), weight.as_strided(weight.shape[:2], weight.stride()[:2]), None, new(x, packed=True))
    return dx, d_weight
