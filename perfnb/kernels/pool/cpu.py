"""CPU kernels of max-pool.

A maximum is separable. Each output row takes the maximum down its window's rows into a padded line,
and then across that line. Both passes are long contiguous loops in either layout. The second runs
at every column whatever the stride, since vectorised waste is cheaper than a strided loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange, uint64
from torch import Tensor

from perfnb.kernels.jit import Array, jit, launch, load, store, task_count
from perfnb.kernels.layouts import new
from perfnb.kernels.pool.window import geometry, pooled_shape

_LOWEST: Any = np.float32(-np.inf)
_NOWHERE: Any = np.int32(2**31 - 1)


@jit()
def _larger(value: Any, best: Any) -> Any:
    return value if (value > best) | (value != value) else best


@jit()
def _maxima(task: int, tasks: int, x: Array, shape: Any, out: Array) -> None:
    h, w, depth, kh, sh, ph, dh, oh, kw, sw, pw, dw, ow = shape
    row, pad, span = uint64(w * depth), uint64(pw * depth), uint64(((ow - 1) * sw + 1) * depth)
    line = np.full(max(w + pw, (ow - 1) * sw + (kw - 1) * dw + 1) * depth, _LOWEST)
    best = np.empty(span, np.float32)
    rows = out.size // (ow * depth)
    for y in range(task * rows // tasks, (task + 1) * rows // tasks):
        fresh = True
        for source in range(y % oh * sh - ph, min(h, y % oh * sh - ph + kh * dh), dh):
            at = uint64(y // oh * h + source) * row
            if source < 0:
                continue
            if fresh:
                for i in range(row):
                    line[pad + i] = load(x, at + i)
            else:
                for i in range(row):
                    line[pad + i] = _larger(load(x, at + i), line[pad + i])
            fresh = False
        for i in range(span):
            best[i] = line[i]
        for kx in range(1, kw):
            at = uint64(kx * dw * depth)
            for i in range(span):
                best[i] = _larger(line[at + i], best[i])
        to = uint64(y * ow * depth)
        if sw == 1:
            for i in range(span):
                store(out, to + i, best[i])
        elif depth == 1:
            for i in range(uint64(ow)):
                store(out, to + i, best[i * uint64(sw)])
        else:
            for column in range(ow):
                at, into = uint64(column * sw * depth), to + uint64(column * depth)
                for i in range(uint64(depth)):
                    store(out, into + i, best[at + i])


@jit()
def _winners(
    task: int, tasks: int, x: Array, shape: Any, sign: Array, out: Array, places: Array
) -> None:
    """As in torch, the first of equal values wins, and the last NaN."""
    h, w, depth, kh, sh, ph, dh, oh, kw, sw, pw, dw, ow = shape
    row, pad, span = uint64(w * depth), uint64(pw * depth), uint64(((ow - 1) * sw + 1) * depth)
    size = max(w + pw, (ow - 1) * sw + (kw - 1) * dw + 1) * depth
    line, line_at = np.full(size, _LOWEST), np.full(size, _NOWHERE)
    best, best_at = np.empty(span, np.float32), np.empty(span, np.int32)
    signs, columns = np.empty(row, np.float32), np.empty(row, np.int32)
    rows, plane = out.size // (ow * depth), -1
    for y in range(task * rows // tasks, (task + 1) * rows // tasks):
        if plane != y // oh:
            plane = y // oh
            for column in range(w):
                for k in range(depth):
                    signs[column * depth + k] = sign[k if depth > 1 else plane % sign.size]
                    columns[column * depth + k] = column
        fresh = True
        for source in range(y % oh * sh - ph, min(h, y % oh * sh - ph + kh * dh), dh):
            at, above = uint64(plane * h + source) * row, np.int32(source * w)
            if source < 0:
                continue
            for i in range(row):
                v, held, held_at = load(x, at + i) * signs[i], line[pad + i], line_at[pad + i]
                wins = fresh | (v > held) | (v != v)
                line[pad + i] = v if wins else held
                line_at[pad + i] = np.int32(above + columns[i]) if wins else held_at
            fresh = False
        for i in range(span):
            best[i], best_at[i] = line[i], line_at[i]
        for kx in range(1, kw):
            at = uint64(kx * dw * depth)
            for i in range(span):
                v, v_at, held, held_at = line[at + i], line_at[at + i], best[i], best_at[i]
                earlier = v_at < held_at
                wins = (v > held) | ((v == held) & earlier)
                wins |= (v != v) & ((held == held) | (not earlier))
                best[i], best_at[i] = (v if wins else held), (v_at if wins else held_at)
        origin, to = uint64(plane * h) * row, uint64(y * ow * depth)
        if depth == 1:
            for i in range(uint64(ow)):
                place = best_at[i * uint64(sw)]
                places[to + i], out[to + i] = place, x[origin + uint64(place)]
        else:
            for column in range(ow):
                at, into = uint64(column * sw * depth), to + uint64(column * depth)
                for i in range(uint64(depth)):
                    place = best_at[at + i]
                    places[into + i], out[into + i] = place, x[origin + uint64(place * depth) + i]


@jit()
def _scatter(
    task: int, tasks: int, grad: Array, places: Array, shape: Any, add: bool, dx: Array
) -> None:
    depth = uint64(shape[2])
    size, outputs = uint64(shape[0] * shape[1]) * depth, uint64(shape[7] * shape[12]) * depth
    planes = dx.size // (shape[0] * shape[1] * shape[2])
    narrow = dx.itemsize < 4  # then sums are made apart, to round only once
    sums = np.empty(size if narrow else uint64(0), np.float32)
    for plane in range(task * planes // tasks, (task + 1) * planes // tasks):
        origin, start = uint64(plane) * size, uint64(plane) * outputs
        if narrow:
            for i in range(size):
                sums[i] = load(dx, origin + i) if add else np.float32(0)
            _add_each(grad, places, start, outputs, depth, sums, uint64(0))
            for i in range(size):
                store(dx, origin + i, sums[i])
        else:
            for i in range(uint64(0) if add else size):
                dx[origin + i] = 0
            _add_each(grad, places, start, outputs, depth, dx, origin)


@jit()
def _add_each(
    grad: Array, places: Array, start: Any, count: Any, depth: Any, sums: Array, origin: Any
) -> None:
    k = uint64(0)
    for i in range(start, start + count):
        at = origin + uint64(places[i]) * depth + k
        store(sums, at, load(sums, at) + load(grad, i))
        k = uint64(0) if k + uint64(1) == depth else k + uint64(1)


@jit(parallel=True)
def _maxima_threaded(tasks: int, x: Array, shape: Any, out: Array) -> None:
    for task in prange(tasks):
        _maxima(np.int64(task), tasks, x, shape, out)


@jit(parallel=True)
def _winners_threaded(
    tasks: int, x: Array, shape: Any, sign: Array, out: Array, places: Array
) -> None:
    for task in prange(tasks):
        _winners(np.int64(task), tasks, x, shape, sign, out, places)


@jit(parallel=True)
def _scatter_threaded(
    tasks: int, grad: Array, places: Array, shape: Any, add: bool, dx: Array
) -> None:
    for task in prange(tasks):
        _scatter(np.int64(task), tasks, grad, places, shape, add, dx)


def _tasks(x: Tensor, most: int) -> int:
    return task_count(min(most, x.numel() >> 13))


def maxima(x: Tensor, window: Sequence[int]) -> Tensor:
    out = new(x, pooled_shape(x.shape, window))
    tasks = _tasks(x, out.numel())
    launch(_maxima, _maxima_threaded, tasks, x.numel(), x, geometry(x, window), out)
    return out


def winners(x: Tensor, window: Sequence[int], sign: Tensor) -> tuple[Tensor, Tensor]:
    """In each window, the value whose product with its channel's `sign` is largest, and its place.

    A place is row × width + column, as int32.
    """
    shape = pooled_shape(x.shape, window)
    out, places = new(x, shape), new(x, shape, torch.int32)
    args = x, geometry(x, window), sign, out, places
    launch(_winners, _winners_threaded, _tasks(x, out.numel()), x.numel(), *args)
    return out, places


def scatter(grad: Tensor, places: Tensor, window: Sequence[int], dx: Tensor, add: bool) -> None:
    """Sum `grad` at `places` in `dx`, on top of what is there or else of zeros."""
    shape = geometry(dx, window)
    tasks = _tasks(dx, dx.shape[0] * dx.shape[1] // shape[2])
    launch(_scatter, _scatter_threaded, tasks, dx.numel(), grad, places, shape, add, dx)
