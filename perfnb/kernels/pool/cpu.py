"""CPU kernels of max-pool.

A maximum is separable. Each output row takes the maximum down its window's rows into a padded line,
and then across that line. Both passes are long contiguous loops in either layout. The second runs
at every column whatever the stride, since vectorised waste is cheaper than a strided loop.

No pass updates a line in place: LLVM would use masked stores, which are ten times slower on AMD.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from perfnb.kernels.jit import Array, jit, load, store
from perfnb.kernels.layouts import new
from perfnb.kernels.pool.window import geometry, pooled_shape
from perfnb.kernels.tasks import launch, task_count

_LOWEST: Any = np.float32(-np.inf)
_SLACK = 32
_NOWHERE: Any = np.int32(2**31 - 1)


@jit()
def _larger(value: Any, best: Any) -> Any:
    return value if (value > best) | (value != value) else best


@jit()
def _line_size(shape: Any) -> Any:
    _, w, depth, _, _, _, _, _, kw, sw, pw, dw, ow = shape
    return uint64(max(w + pw, (ow - 1) * sw + (kw - 1) * dw + 1) * depth + _SLACK)


@jit()
def _whole_turns(count: int) -> Any:
    """Round a loop count up, to avoid a scalar tail. The line is padded to allow for it."""
    return uint64((count + _SLACK - 1) // _SLACK * _SLACK)


@jit()
def _maxima(task: int, tasks: int, x: Array, shape: Any, out: Array) -> None:
    h, w, depth, kh, sh, ph, dh, oh, kw, sw, pw, dw, ow = shape
    row, pad, size = uint64(w * depth), uint64(pw * depth), _line_size(shape)
    span = _whole_turns(((ow - 1) * sw + 1) * depth)
    lines = np.full(uint64(4) * size, _LOWEST)
    rows = out.size // (ow * depth)
    for y in range(task * rows // tasks, (task + 1) * rows // tasks):
        held, spare, fresh = uint64(0), size, True
        for source in range(y % oh * sh - ph, min(h, y % oh * sh - ph + kh * dh), dh):
            at = uint64(y // oh * h + source) * row
            if source < 0:
                continue
            if fresh:
                for i in range(row):
                    lines[spare + pad + i] = load(x, at + i)
            else:
                for i in range(row):
                    lines[spare + pad + i] = _larger(load(x, at + i), lines[held + pad + i])
            held, spare, fresh = spare, held, False
        line = held
        for kx in range(1, kw):
            at, spare = line + uint64(kx * dw * depth), uint64(2 + kx % 2) * size
            for i in range(span):
                lines[spare + i] = _larger(lines[at + i], lines[held + i])
            held = spare
        to = uint64(y * ow * depth)
        if sw == 1:
            for i in range(uint64(ow * depth)):
                store(out, to + i, lines[held + i])
        elif depth == 1:
            for i in range(uint64(ow)):
                store(out, to + i, lines[held + i * uint64(sw)])
        else:
            for column in range(ow):
                at, into = held + uint64(column * sw * depth), to + uint64(column * depth)
                for i in range(uint64(depth)):
                    store(out, into + i, lines[at + i])


@jit()
def _challenge(keys: Array, places: Array, rival: Any, held: Any, count: Any, to: Any) -> None:
    """Compare as torch does: the first of equal values wins, and so does the last NaN."""
    for i in range(count):
        v, v_at, u, u_at = keys[rival + i], places[rival + i], keys[held + i], places[held + i]
        wins = (v > u) | ((v == u) & (v_at < u_at)) | ((v != v) & ((u == u) | (v_at > u_at)))
        keys[to + i] = v if wins else u
        places[to + i] = v_at if wins else u_at


@jit()
def _winners(
    task: int, tasks: int, x: Array, shape: Any, sign: Array, out: Array, places: Array
) -> None:
    h, w, depth, kh, sh, ph, dh, oh, kw, sw, pw, dw, ow = shape
    row, pad, size = uint64(w * depth), uint64(pw * depth), _line_size(shape)
    keys, keys_at = np.full(uint64(4) * size, _LOWEST), np.full(uint64(4) * size, _NOWHERE)
    signs, columns = np.empty(row, np.float32), np.empty(row, np.int32)
    for column in range(w):
        for k in range(depth):
            signs[column * depth + k], columns[column * depth + k] = sign[k], column
    # With many channels, each window is a long enough loop by itself, and nothing is wasted.
    by_window = sw > 1 and depth >= _SLACK
    turns, span = (
        (ow, uint64(depth)) if by_window else (1, _whole_turns(((ow - 1) * sw + 1) * depth))
    )
    rows = out.size // (ow * depth)
    for y in range(task * rows // tasks, (task + 1) * rows // tasks):
        plane = y // oh
        if depth == 1 and signs[0] != sign[plane % sign.size]:
            for i in range(row):
                signs[i] = sign[plane % sign.size]
        held, spare, fresh = uint64(0), size, True
        for source in range(y % oh * sh - ph, min(h, y % oh * sh - ph + kh * dh), dh):
            if source >= 0:
                at, above = uint64(plane * h + source) * row, np.int32(source * w)
                _descend(
                    x, at, signs, above, columns, keys, keys_at, held + pad, spare + pad, fresh
                )
                held, spare, fresh = spare, held, False
        line = held
        for kx in range(1, kw):
            at, spare = line + uint64(kx * dw * depth), uint64(2 + kx % 2) * size
            for turn in range(turns):
                start = uint64(turn * sw * depth)
                _challenge(keys, keys_at, at + start, held + start, span, spare + start)
            held = spare
        origin, to = uint64(plane * h) * row, uint64(y * ow * depth)
        if depth == 1:
            for i in range(uint64(ow)):
                place = keys_at[held + i * uint64(sw)]
                places[to + i], out[to + i] = place, x[origin + uint64(place)]
        else:
            for column in range(ow):
                at, into = held + uint64(column * sw * depth), to + uint64(column * depth)
                for i in range(uint64(depth)):
                    place = keys_at[at + i]
                    places[into + i], out[into + i] = place, x[origin + uint64(place * depth) + i]


@jit()
def _descend(
    x: Array,
    at: Any,
    signs: Array,
    above: Any,
    columns: Array,
    keys: Array,
    places: Array,
    held: Any,
    to: Any,
    fresh: bool,
) -> None:
    """Combine one more input row with the line at `held`, and write the result at `to`."""
    if fresh:
        for i in range(uint64(signs.size)):
            keys[to + i], places[to + i] = load(x, at + i) * signs[i], above + columns[i]
        return
    for i in range(uint64(signs.size)):
        v, v_at = load(x, at + i) * signs[i], np.int32(above + columns[i])
        u, u_at = keys[held + i], places[held + i]
        wins = (v > u) | (v != v)
        keys[to + i] = v if wins else u
        places[to + i] = v_at if wins else u_at


@jit()
def _scatter(
    task: int, tasks: int, grad: Array, places: Array, shape: Any, add: bool, dx: Array
) -> None:
    depth = uint64(shape[2])
    size, outputs = uint64(shape[0] * shape[1]) * depth, uint64(shape[7] * shape[12]) * depth
    planes = dx.size // (shape[0] * shape[1] * shape[2])
    narrow = dx.itemsize < 4  # bfloat16 is summed in a buffer, to round only once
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


def _tasks(x: Tensor, most: int) -> int:
    return task_count(min(most, x.numel() >> 13))


def maxima(x: Tensor, window: Sequence[int]) -> Tensor:
    out = new(x, pooled_shape(x.shape, window))
    tasks = _tasks(x, out.numel())
    launch(_maxima, tasks, x.numel(), x, geometry(x, window), out)
    return out


def winners(x: Tensor, window: Sequence[int], sign: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each window's value with the largest `sign` × value, and its flat int32 index."""
    shape = pooled_shape(x.shape, window)
    sign = x.new_ones(x.shape[1], dtype=torch.float32) if sign is None else sign
    out, places = new(x, shape), new(x, shape, torch.int32)
    args = x, geometry(x, window), sign, out, places
    launch(_winners, _tasks(x, out.numel()), x.numel(), *args)
    return out, places


def scatter(
    grad: Tensor, places: Tensor, window: Sequence[int], dx: Tensor, add: bool = False
) -> None:
    """Add `grad` to `dx` at `places`, on top of its values or of zeros."""
    shape = geometry(dx, window)
    tasks = _tasks(dx, dx.shape[0] * dx.shape[1] // shape[2])
    launch(_scatter, tasks, dx.numel(), grad, places, shape, add, dx)
