"""The forward pass of a linear layer. A task takes a range of its outputs."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from perfnb.kernels.jit import jit
from perfnb.kernels.layouts import new
from perfnb.kernels.matmul.blocks import product, to_strips
from perfnb.kernels.simd import LANES, is_given, null
from perfnb.kernels.tasks import Pointer, launch

_DEPTH, _WIDTH, _HEIGHT = 256, 256, 48
"""A strip of the weights then fits the L1 cache, and their block fits L2 beside a band of `x`."""


@jit()
def _linear(
    task: int,
    tasks: int,
    strips: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    sizes: Any,
) -> None:
    m, k, n, by_output, by_input = sizes
    left = task * _WIDTH
    columns = min(_WIDTH, n - left)
    for first in range(0, k, _DEPTH):
        depth, block = min(_DEPTH, k - first), weight + (first * by_input + left * by_output)
        to_strips(block, by_input, by_output, depth, columns, strips)
        for top in range(0, m, _HEIGHT):
            a, rows = x + (top * k + first), min(_HEIGHT, m - top)
            for j in range(0, columns, LANES):
                b, c = strips + j * depth, out + (top * n + left + j)
                start, down = c, n
                if first == 0:
                    start, down = bias + (left + j) if is_given(bias) else null(), 0
                product(a, k, 1, b, LANES, c, n, start, down, rows, columns - j, depth, 1, 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` is a contiguous matrix."""
    out, sizes = new(x, (len(x), len(weight))), (*x.shape, len(weight), *weight.stride())
    args = x, weight, bias, out, sizes
    launch(_linear, -(-len(weight) // _WIDTH), out.numel(), *args, scratch=_DEPTH * _WIDTH)
    return out
