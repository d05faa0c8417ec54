"""CUDA kernels of batch norm, with the functions of `cpu`.

A reduction has two stages, and no atomics, so its order is fixed. First each channel's elements are
cut into as many slices as it takes to fill the grid, and a block reduces one slice in shared
memory. Then a block per channel reduces the slices. When channels are packed, a block takes a tile
of adjacent channels, so that in both layouts adjacent threads read adjacent addresses.

A partial result is (count, mean, sum of squared deviations), which merges without cancellation in
float32. For gradients it is two plain sums.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import MAX_THREADS, ZERO, cuda, split
from perfnb.kernels.layouts import inner_size, new
from perfnb.kernels.norm import formulas

_SHARED = 3 * MAX_THREADS
_WARP = 32

activated = gpu.device_function(formulas.activated)
passed = gpu.device_function(formulas.passed)
spread = gpu.device_function(formulas.spread)


@gpu.device_function
def _merged(n: Any, a: Any, b: Any, m: Any, c: Any, d: Any, as_moments: bool) -> Any:
    if not as_moments:
        return n, a + c, b + d
    if m == ZERO:
        return n, a, b
    delta, share = c - a, m / (n + m)
    return n + m, a + delta * share, b + d + n * share * delta * delta


@gpu.device_function
def _reduce_block(shared: Any, n: Any, a: Any, b: Any, tile: int, as_moments: bool) -> Any:
    """Merge the results of threads a multiple of `tile` apart. The first `tile` get the totals."""
    t, gap = cuda.threadIdx.x, cuda.blockDim.x >> 1
    while gap >= tile:
        if gap <= t < 2 * gap:
            shared[t], shared[MAX_THREADS + t], shared[2 * MAX_THREADS + t] = n, a, b
        cuda.syncthreads()
        if t < gap:
            o = t + gap
            m, c, d = shared[o], shared[MAX_THREADS + o], shared[2 * MAX_THREADS + o]
            n, a, b = _merged(n, a, b, m, c, d, as_moments)
        gap >>= 1
    cuda.syncthreads()  # the next piece of work writes the same cells
    return n, a, b


@cache
def _slice_kernel(dtype: torch.dtype, as_moments: bool) -> Any:
    load, _ = gpu.accessors(dtype)

    @gpu.kernel
    def reduce_slices(
        x: Any,
        grad: Any,
        terms: Any,
        mode: int,
        c: int,
        inner: int,
        tile: int,
        slices: int,
        parts: Any,
    ) -> None:
        shared = cuda.shared.array(_SHARED, np.float32)
        walker, lane = split(cuda.threadIdx.x, tile)
        walkers, count = split(cuda.blockDim.x, tile)[0], split(x.size, c)[0]
        for work in range(cuda.blockIdx.x, split(c + tile - 1, tile)[0] * slices, cuda.gridDim.x):
            group, piece = split(work, slices)
            k = group * tile + lane
            n = a = b = pivot = ZERO
            j, seen = piece * walkers + walker, 0
            while k < c and j < count:
                outer, offset = split(j, inner)
                at = (outer * c + k) * inner + offset
                v = load(x, at)
                if as_moments:
                    pivot = v if seen == 0 else pivot
                    a += v - pivot
                    b += (v - pivot) * (v - pivot)
                else:
                    g = passed(load(grad, at), v, terms[k], terms[c + k], terms[2 * c + k], mode)
                    a += g
                    b += g * (v - terms[k])
                j += slices * walkers
                seen += 1
            if as_moments and seen > 0:
                n = np.float32(seen)
                a, b = pivot + a / n, b - a * a / n
            n, a, b = _reduce_block(shared, n, a, b, tile, as_moments)
            if walker == 0 and k < c:
                at = k * slices + piece
                parts[at], parts[c * slices + at], parts[2 * c * slices + at] = n, a, b

    return reduce_slices


@gpu.kernel
def _reduce_channels(parts: Any, c: int, slices: int, as_moments: bool, out: Any) -> None:
    shared = cuda.shared.array(_SHARED, np.float32)
    for k in range(cuda.blockIdx.x, c, cuda.gridDim.x):
        n = a = b = ZERO
        for at in range(k * slices + cuda.threadIdx.x, (k + 1) * slices, cuda.blockDim.x):
            m, e, f = parts[at], parts[c * slices + at], parts[2 * c * slices + at]
            n, a, b = _merged(n, a, b, m, e, f, as_moments)
        n, a, b = _reduce_block(shared, n, a, b, 1, as_moments)
        if cuda.threadIdx.x == 0:
            out[k] = a
            out[c + k] = (ZERO if b < ZERO else b / n) if as_moments else b


@cache
def _elementwise_kernel(dtype: torch.dtype, backward: bool) -> Any:
    load, store = gpu.accessors(dtype)

    @gpu.kernel
    def apply(x: Any, grad: Any, terms: Any, mode: int, c: int, inner: int, out: Any) -> None:
        for at in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            k = split(split(at, inner)[0], c)[1]
            v, mean, scale, bias = load(x, at), terms[k], terms[c + k], terms[2 * c + k]
            if backward:
                g = passed(load(grad, at), v, mean, scale, bias, mode)
                store(out, at, g * scale + spread(v, mean, terms[3 * c + k], terms[4 * c + k]))
            else:
                store(out, at, activated(v, mean, scale, bias, mode))

    return apply


def _reduce(x: Tensor, grad: Tensor, terms: Tensor | None, mode: int) -> Tensor:
    c, inner, grid = x.shape[1], inner_size(x), gpu.GRID
    tile = 1 if inner > 1 else min(1 << (c - 1).bit_length(), _WARP, grid.threads)
    groups, walkers = -(-c // tile), grid.threads // tile
    slices = max(1, min(-(-grid.blocks // groups), x.numel() // (c * walkers)))
    parts, out = (x.new_empty(size, dtype=torch.float32) for size in (3 * c * slices, (2, c)))
    first = _slice_kernel(x.dtype, terms is None)
    table = out if terms is None else terms
    gpu.launch(first, groups * slices, x, grad, table, mode, c, inner, tile, slices, parts)
    gpu.launch(_reduce_channels, c, parts, c, slices, terms is None, out)
    return out


def _apply(x: Tensor, grad: Tensor, terms: Tensor, mode: int, backward: bool) -> Tensor:
    out, kernel = new(x), _elementwise_kernel(x.dtype, backward)
    gpu.launch_over(kernel, x.numel(), x, grad, terms, mode, x.shape[1], inner_size(x), out)
    return out


def moments(x: Tensor) -> Tensor:
    return _reduce(x, x, None, formulas.LINEAR)


def normalize(x: Tensor, terms: Tensor, mode: int) -> Tensor:
    return _apply(x, x, terms, mode, backward=False)


def gradient_sums(grad: Tensor, x: Tensor, terms: Tensor, mode: int) -> Tensor:
    return _reduce(x, grad, terms, mode)


def input_gradient(grad: Tensor, x: Tensor, terms: Tensor, mode: int) -> Tensor:
    return _apply(x, grad, terms, mode, backward=True)
