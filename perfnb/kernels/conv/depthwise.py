"""Depthwise convolution on channels-last images, for any filter size, stride and dilation.

Each pixel of the result gathers from a list of taps, which leaves out those in the padding. The
backward pass gathers from the output's gradient in the same way, and sums the weight's gradient in
the same pass over memory.
"""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any

import numpy as np
from numba import uint64
from torch import Tensor

from perfnb.kernels.jit import Array, jit
from perfnb.kernels.layouts import new
from perfnb.kernels.matmul.blocks import clear
from perfnb.kernels.simd import LANES, load, load_first, store, store_first
from perfnb.kernels.tasks import Constant, Pointer, launch, task_count

_MOST_PARTS = 32
_WIDE = 2 * LANES


def _along_axis(size: int, other: int, filter: Any, backward: bool) -> tuple[Any, list[Any]]:
    """Return each position's first source and pattern, and the patterns' (distance, tap) pairs."""
    (length, stride, padding, dilation), patterns = filter, {}  # type: ignore[var-annotated]
    taps: list[list[tuple[int, int]]] = [[] for _ in range(size)]
    for output, tap in itertools.product(range(other if backward else size), range(length)):
        input = output * stride - padding + tap * dilation
        if 0 <= input < (size if backward else other):
            taps[input if backward else output].append((output if backward else input, tap))
    places = []
    for pairs in taps:
        first = pairs[0][0] if pairs else 0
        pattern = tuple((source - first, tap) for source, tap in pairs)
        places.append((first, patterns.setdefault(pattern, len(patterns))))
    return np.array(places, np.int64), list(patterns)


@lru_cache(256)
def _tables(shape: Any, size: Any, filters: Any, pitch: int, backward: bool) -> tuple[Array, ...]:
    """For each row and column of the result, an offset into the source and one into the taps.

    There the number of taps comes first, and then each tap's offsets into the source and weights.
    """
    (_, c, h, w), (kh, kw) = shape, (filter[0] for filter in filters)
    rows, down = _along_axis(size[0], h, filters[0], backward)
    columns, across = _along_axis(size[1], w, filters[1], backward)
    taps = np.zeros((len(down), len(across), 1 + 2 * kh * kw), np.int64)
    for (i, first), (j, second) in itertools.product(enumerate(down), enumerate(across)):
        pairs = [((y * w + x) * c, (ky * kw + kx) * pitch) for y, ky in first for x, kx in second]
        taps[i, j, : 1 + 2 * len(pairs)] = len(pairs), *itertools.chain(*pairs)
    return rows * (w * c, taps[0].size), columns * (c, taps.shape[2]), taps.ravel()


@jit()
def _gather(
    task: int,
    tasks: int,
    source: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Pointer,
    is_backward: Constant,
    x: Pointer,
    parts: Pointer,
    rows: Array,
    columns: Array,
    taps: Array,
    sizes: Any,
) -> None:
    """Backward, `source` is a gradient, and each task sums a weight gradient in `parts`."""
    images, channels, image_size, weights_size = sizes
    height, width = len(rows), len(columns)
    sums = parts + task * weights_size
    if is_backward:
        clear(sums, weights_size)
    for line in range(task * images * height // tasks, (task + 1) * images * height // tasks):
        image, y = divmod(line, height)
        for column in range(width):
            origin = source + (image * image_size + rows[y, 0] + columns[column, 0])
            pattern, at = rows[y, 1] + columns[column, 1], (line * width + column) * channels
            listed = range(pattern + 1, pattern + 1 + 2 * taps[uint64(pattern)], 2)
            for c in range(0, channels & -_WIDE, _WIDE):
                low, high = load(bias + c), load(bias + (c + LANES))
                x_low = x_high = low
                if is_backward:
                    x_low, x_high = load(x + (at + c)), load(x + (at + c + LANES))
                for i in listed:
                    pixel, tap = origin + (taps[uint64(i)] + c), taps[uint64(i + 1)] + c
                    first, second = load(pixel), load(pixel + LANES)
                    low += first * load(weights + tap)
                    high += second * load(weights + (tap + LANES))
                    if is_backward:
                        store(sums + tap, load(sums + tap) + first * x_low)
                        store(sums + (tap + LANES), load(sums + (tap + LANES)) + second * x_high)
                store(out + (at + c), low)
                store(out + (at + c + LANES), high)
            for c in range(channels & -_WIDE, channels, LANES):
                low = x_low = load(bias + c)
                if is_backward:
                    x_low = load_first(x + (at + c), channels - c)
                for i in listed:
                    first = load_first(origin + (taps[uint64(i)] + c), channels - c)
                    tap = taps[uint64(i + 1)] + c
                    low += first * load(weights + tap)
                    if is_backward:
                        store(sums + tap, load(sums + tap) + first * x_low)
                store_first(out + (at + c), low, channels - c)


def _run(source: Tensor, weight: Tensor, bias: Any, out: Tensor, x: Any, geometry: Any) -> Any:
    (n, c, h, w), (_, _, kh, kw), is_backward = source.shape, weight.shape, x is not None
    pitch = -(-c // LANES) * LANES | LANES
    weights, start = weight.new_zeros(kh, kw, pitch), weight.new_zeros(pitch)
    weights.as_strided(weight.shape, (1, 0, kw * pitch, pitch)).copy_(weight)
    if bias is not None:
        start[:c] = bias
    filters = tuple(zip((kh, kw), *geometry[:3], strict=True))
    tables = _tables(source.shape, out.shape[2:], filters, pitch, is_backward)
    tasks = min(task_count(out.numel() >> 15), _MOST_PARTS)
    parts = weight.new_empty(tasks, kh, kw, pitch) if is_backward else None
    sizes = n, c, h * w * c, weights.numel()
    args = source, weights, start, out, is_backward, x, parts, *tables, sizes
    launch(_gather, tasks, out.numel(), *args)
    return parts


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    out = new(x, geometry.output_shape(x.shape, weight.shape), packed=True)
    _run(x, weight, bias, out, None, geometry)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, needed: Any
) -> tuple[Tensor | None, Tensor | None]:
    dx = new(x, packed=True)
    parts = _run(grad, weight, None, dx, x, geometry)
    return dx, parts.sum(0).as_strided(weight.shape, (1, 0, *parts.stride()[1:3]))
