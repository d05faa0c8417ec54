"""CUDA kernels of max-pool, with the functions of `cpu`.

A thread takes one element of what is written, in memory order, so that writes are coalesced in both
layouts. Backward gathers from the windows that hold an input, which needs no atomics and keeps the
order of sums fixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import ZERO, cuda, split
from perfnb.kernels.layouts import new
from perfnb.kernels.pool.window import geometry, pooled_shape

_ONE: Any = np.float32(1)


@gpu.device_function
def _locate(at: int, height: int, width: int, depth: int) -> Any:
    pixel, k = split(at, depth)
    line, column = split(pixel, width)
    plane, row = split(line, height)
    return plane, row, column, k


@cache
def _forward_kernel(dtype: torch.dtype, track: bool) -> Any:
    load, _ = gpu.accessors(dtype)

    @gpu.kernel
    def pool(x: Any, shape: Any, sign: Any, out: Any, places: Any) -> None:
        h, w, depth, kh, sh, ph, dh, oh, kw, sw, pw, dw, ow = shape
        for at in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            plane, row, column, k = _locate(at, oh, ow, depth)
            origin, factor = plane * h * w * depth + k, _ONE
            if track:
                factor = sign[split(plane * depth + k, sign.size)[1]]
            best, place = ZERO, -1
            for ky in range(kh):
                y = row * sh - ph + ky * dh
                for kx in range(kw):
                    across = column * sw - pw + kx * dw
                    if 0 <= y < h and 0 <= across < w:
                        v = load(x, origin + (y * w + across) * depth) * factor
                        if place < 0 or v > best or v != v:
                            best, place = v, y * w + across
            out[at] = x[origin + place * depth]
            if track:
                places[at] = place

    return pool


@gpu.device_function
def _windows_over(position: int, reach: int, stride: int, count: int) -> Any:
    """The windows whose extent covers a position in the padded input: first, and last + 1."""
    first = split(position - reach + stride - 1, stride)[0] if position > reach else 0
    return first, min(count, split(position, stride)[0] + 1)


@cache
def _backward_kernel(dtype: torch.dtype) -> Any:
    load, store = gpu.accessors(dtype)

    @gpu.kernel
    def gather(grad: Any, places: Any, shape: Any, add: bool, dx: Any) -> None:
        h, w, depth, kh, sh, ph, dh, oh, kw, sw, pw, dw, ow = shape
        for at in range(cuda.grid(1), dx.size, cuda.gridsize(1)):
            plane, y, across, k = _locate(at, h, w, depth)
            top, bottom = _windows_over(y + ph, (kh - 1) * dh, sh, oh)
            left, right = _windows_over(across + pw, (kw - 1) * dw, sw, ow)
            total = load(dx, at) if add else ZERO
            for row in range(top, bottom):
                for column in range(left, right):
                    window = ((plane * oh + row) * ow + column) * depth + k
                    if places[window] == y * w + across:
                        total += load(grad, window)
            store(dx, at, total)

    return gather


def maxima(x: Tensor, window: Sequence[int]) -> Tensor:
    out = new(x, pooled_shape(x.shape, window))
    gpu.launch_over(
        _forward_kernel(x.dtype, False), out.numel(), x, geometry(x, window), *_unused(out)
    )
    return out


def _unused(out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, between stand-ins for the signs and the places."""
    return out.new_empty(1, dtype=torch.float32), out, out.new_empty(1, dtype=torch.int32)


def winners(x: Tensor, window: Sequence[int], sign: Tensor) -> tuple[Tensor, Tensor]:
    shape = pooled_shape(x.shape, window)
    out, places = new(x, shape), new(x, shape, torch.int32)
    kernel = _forward_kernel(x.dtype, True)
    gpu.launch_over(kernel, out.numel(), x, geometry(x, window), sign, out, places)
    return out, places


def scatter(grad: Tensor, places: Tensor, window: Sequence[int], dx: Tensor, add: bool) -> None:
    kernel = _backward_kernel(dx.dtype)
    gpu.launch_over(kernel, dx.numel(), grad, places, geometry(dx, window), add, dx)
