"""CUDA kernels of max-pool, with the functions of `cpu`.

A thread takes one element of what is written, in memory order, so that writes are coalesced in both
layouts. Backward gathers from the windows that hold an input, which needs no atomics and keeps the
order of sums fixed. Each window gets kernels of its own, in which the loops over it unroll.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import ONE, ZERO, cuda, index, load, offset, split, store
from perfnb.kernels.layouts import is_packed, new
from perfnb.kernels.pool.window import pooled_shape, taps


@gpu.device_function
def _locate(at: int, height: int, width: int, depth: int) -> Any:
    pixel, k = split(at, depth)
    line, column = split(pixel, width)
    plane, row = split(line, height)
    return plane, row, column, k


@gpu.device_function
def winner(
    x: Any, start: int, h: int, w: int, depth: int, window: Any, row: int, column: int, sign: Any
) -> Any:
    """The value in a window whose product with `sign` is largest, and its row × width + column.

    As in torch, the first of equal values wins, and the last NaN.
    """
    kh, sh, ph, dh, kw, sw, pw, dw = window
    best, key, place = ZERO, ZERO, index(-1)
    for ky in range(kh):
        y = index(row * sh - ph + ky * dh)
        for kx in range(kw):
            across = index(column * sw - pw + kx * dw)
            if (y >= 0) & (y < h) & (across >= 0) & (across < w):
                here = offset(across, y, w)
                v = load(x, offset(start, here, depth))
                rival = v * sign
                if (place < 0) | (rival > key) | (rival != rival):
                    best, key, place = v, rival, here
    return best, place


@cache
def _forward_kernel(window: tuple[int, ...]) -> gpu.Kernel:
    def pool(x: Any, sizes: Any, count: int, out: Any, places: Any, track: int) -> None:
        h, w, depth, oh, ow = sizes
        at = cuda.grid(1)
        while at < count:
            plane, row, column, k = _locate(at, oh, ow, depth)
            start = offset(k, plane, h * w * depth)
            value, place = winner(x, start, h, w, depth, window, row, column, ONE)
            store(out, at, value)
            if track:
                places[at] = place
            at += cuda.gridsize(1)

    return pool


@gpu.device_function
def _windows_over(position: int, reach: int, stride: int, count: int) -> Any:
    """The windows whose extent covers a position in the padded input: first, and last + 1."""
    first = split(position - reach + stride - 1, stride)[0] if position > reach else 0
    return first, min(count, split(position, stride)[0] + 1)


@cache
def _backward_kernel(window: tuple[int, ...]) -> gpu.Kernel:
    def gather(grad: Any, places: Any, sizes: Any, count: int, dx: Any) -> None:
        (h, w, depth, oh, ow), (kh, sh, ph, dh, kw, sw, pw, dw) = sizes, window
        at = cuda.grid(1)
        while at < count:
            plane, y, across, k = _locate(at, h, w, depth)
            top, bottom = _windows_over(y + ph, (kh - 1) * dh, sh, oh)
            left, right = _windows_over(across + pw, (kw - 1) * dw, sw, ow)
            total = ZERO
            for row in range(top, bottom):
                for column in range(left, right):
                    pooled = offset(k, offset(column, offset(row, plane, oh), ow), depth)
                    if places[pooled] == offset(across, y, w):
                        total += load(grad, pooled)
            store(dx, at, total)
            at += cuda.gridsize(1)

    return gather


def _sizes(x: Tensor, window: Sequence[int]) -> tuple[int, ...]:
    return x.shape[2], x.shape[3], x.shape[1] if is_packed(x) else 1, window[4], window[9]


def _pool(x: Tensor, window: Sequence[int], track: bool) -> tuple[Tensor, Tensor]:
    shape = pooled_shape(x.shape, window)
    out = new(x, shape)
    places = new(x, shape, torch.int32) if track else x.new_empty(0, dtype=torch.int32)
    args = x, _sizes(x, window), out.numel(), out, places, int(track)
    gpu.launch_over(_forward_kernel(taps(window)), out.numel(), *args)
    return out, places


def maxima(x: Tensor, window: Sequence[int]) -> Tensor:
    return _pool(x, window, False)[0]


def winners(x: Tensor, window: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _pool(x, window, True)


def scatter(grad: Tensor, places: Tensor, window: Sequence[int], dx: Tensor) -> None:
    args = grad, places, _sizes(dx, window), dx.numel(), dx
    gpu.launch_over(_backward_kernel(taps(window)), dx.numel(), *args)
