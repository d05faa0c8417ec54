"""CPU kernels of batch norm.

`terms`, a float32 table with a column per channel, has the rows mean, scale (weight / deviation)
and bias, and for the backward pass also offset and slope. `act` is an activation's code.

Each has two loops. With `inner` above 1 (NCHW) a run of that many elements shares one channel's
terms. With `inner` 1 (channels-last) the terms are repeated to over a hundred columns, so that the
loop is long enough to vectorise with few channels. Offsets are unsigned, which spares the check for
negative indices. Sums are float32 over a short stretch, and float64 across stretches.
A pass that follows a reduction takes its bands backwards, as the last read are still cached.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba import prange, uint64
from torch import Tensor

from perfnb.kernels.jit import ZERO, Array, jit, launch, load, store, task_count
from perfnb.kernels.layouts import inner_size, new
from perfnb.kernels.norm import formulas
from perfnb.kernels.streaming import fence, fetch_ahead, flush

_COLUMNS = 128
_PIECE = 256
_STRETCH = 2048
_ROWS = 128

activated = jit(exact=True)(formulas.activated)
passed = jit(exact=True)(formulas.passed)
spread = jit()(formulas.spread)


@jit()
def _band(task: int, tasks: int, size: int, run: int) -> tuple[int, int]:
    """Return the range of contiguous runs that a task processes."""
    runs = (size + run - 1) // run
    return task * runs // tasks, (task + 1) * runs // tasks


@jit()
def _moments(task: int, tasks: int, x: Array, inner: int, terms: Array, sums: Array) -> None:
    """Sum (x - terms[0]) and its square, in chunks with local pivots to avoid cancellation."""
    width = terms.shape[1]
    if inner > 1:
        first, last = _band(task, tasks, x.size, inner)
        for run in range(first, last):
            for start in range(run * inner, (run + 1) * inner, _STRETCH):
                count, at = min(_STRETCH, (run + 1) * inner - start), uint64(start)
                pivot, total, square = load(x, at), ZERO, ZERO
                for i in range(uint64(count)):
                    d = load(x, at + i) - pivot
                    total += d
                    square += d * d
                _recentre(sums, task, run % width, terms, pivot, total, square, count)
        return
    first, last = _band(task, tasks, x.size, width)
    for top in range(first, last, _ROWS):
        part = np.zeros((3, width), np.float32)
        pivots, totals, squares = part[0], part[1], part[2]
        size = min(min(top + _ROWS, last) * width, x.size) - top * width
        for i in range(min(width, size)):
            pivots[i] = load(x, top * width + i)
        for start in range(0, size, width):
            at = uint64(top * width + start)
            fetch_ahead(x, at, width)
            for j in range(uint64(min(width, size - start))):
                d = load(x, at + j) - pivots[j]
                totals[j] += d
                squares[j] += d * d
        for i in range(min(width, size)):
            count = size // width + (i < size % width)
            _recentre(sums, task, i, terms, pivots[i], totals[i], squares[i], count)


@jit()
def _recentre(
    sums: Array, task: int, k: int, terms: Array, pivot: Any, total: Any, square: Any, count: int
) -> None:
    shift = np.float64(pivot) - np.float64(terms[0, k])
    sums[task, 0, k] += total + count * shift
    sums[task, 1, k] += square + shift * (2.0 * total + count * shift)


@jit()
def _normalize(
    task: int, tasks: int, x: Array, inner: int, terms: Array, act: int, out: Array
) -> None:
    width = terms.shape[1]
    length, piece = (inner, _PIECE) if inner > 1 else (width, width)
    buffer = np.empty(piece, out.dtype)
    first, last = _band(tasks - 1 - task, tasks, x.size, length)
    for run in range(first, last):
        end, k = min((run + 1) * length, x.size), run % width
        for start in range(run * length, end, piece):
            at, count = uint64(start), uint64(min(piece, end - start))
            if inner > 1:
                mean, scale, bias = terms[0, k], terms[1, k], terms[2, k]
                for i in range(count):
                    store(buffer, i, activated(load(x, at + i), mean, scale, bias, act))
            else:
                fetch_ahead(x, at, width)
                for i in range(count):
                    y = activated(load(x, at + i), terms[0, i], terms[1, i], terms[2, i], act)
                    store(buffer, i, y)
            flush(buffer, 0, count, out, at)
    fence()


@jit()
def _gradient_sums(
    task: int, tasks: int, x: Array, inner: int, terms: Array, act: int, grad: Array, sums: Array
) -> None:
    """Sum g and g * (x - mean), where g is the gradient at the activation's input."""
    width = terms.shape[1]
    if inner > 1:
        first, last = _band(task, tasks, x.size, inner)
        for run in range(first, last):
            k = run % width
            mean, scale, bias = terms[0, k], terms[1, k], terms[2, k]
            for start in range(run * inner, (run + 1) * inner, _STRETCH):
                at, total, moment = uint64(start), ZERO, ZERO
                for i in range(uint64(min(_STRETCH, (run + 1) * inner - start))):
                    v = load(x, at + i)
                    g = passed(load(grad, at + i), v, mean, scale, bias, act)
                    total += g
                    moment += g * (v - mean)
                sums[task, 0, k] += total
                sums[task, 1, k] += moment
        return
    first, last = _band(task, tasks, x.size, width)
    for top in range(first, last, _ROWS):
        totals, moments = np.zeros(width, np.float32), np.zeros(width, np.float32)
        for run in range(top, min(top + _ROWS, last)):
            at = uint64(run * width)
            fetch_ahead(x, at, width)
            fetch_ahead(grad, at, width)
            for i in range(uint64(min(width, x.size - run * width))):
                v = load(x, at + i)
                g = passed(load(grad, at + i), v, terms[0, i], terms[1, i], terms[2, i], act)
                totals[i] += g
                moments[i] += g * (v - terms[0, i])
        for k in range(width):
            sums[task, 0, k] += totals[k]
            sums[task, 1, k] += moments[k]


@jit()
def _input_gradient(
    task: int, tasks: int, x: Array, inner: int, terms: Array, act: int, grad: Array, dx: Array
) -> None:
    width = terms.shape[1]
    length, piece = (inner, _PIECE) if inner > 1 else (width, width)
    buffer = np.empty(piece, dx.dtype)
    first, last = _band(tasks - 1 - task, tasks, x.size, length)
    for run in range(first, last):
        end, k = min((run + 1) * length, x.size), run % width
        for start in range(run * length, end, piece):
            at, count = uint64(start), uint64(min(piece, end - start))
            if inner > 1:
                mean, scale, bias = terms[0, k], terms[1, k], terms[2, k]
                offset, slope = terms[3, k], terms[4, k]
                for i in range(count):
                    v = load(x, at + i)
                    g = passed(load(grad, at + i), v, mean, scale, bias, act)
                    store(buffer, i, g * scale + spread(v, mean, offset, slope))
            else:
                for i in range(count):
                    v, mean, scale = load(x, at + i), terms[0, i], terms[1, i]
                    g = passed(load(grad, at + i), v, mean, scale, terms[2, i], act)
                    store(buffer, i, g * scale + spread(v, mean, terms[3, i], terms[4, i]))
            flush(buffer, 0, count, dx, at)
    fence()


@jit(parallel=True)
def _moments_threaded(tasks: int, x: Array, inner: int, terms: Array, sums: Array) -> None:
    for task in prange(tasks):
        _moments(np.int64(task), tasks, x, inner, terms, sums)


@jit(parallel=True)
def _normalize_threaded(
    tasks: int, x: Array, inner: int, terms: Array, act: int, out: Array
) -> None:
    for task in prange(tasks):
        _normalize(np.int64(task), tasks, x, inner, terms, act, out)


@jit(parallel=True)
def _gradient_sums_threaded(
    tasks: int, x: Array, inner: int, terms: Array, act: int, grad: Array, sums: Array
) -> None:
    for task in prange(tasks):
        _gradient_sums(np.int64(task), tasks, x, inner, terms, act, grad, sums)


@jit(parallel=True)
def _input_gradient_threaded(
    tasks: int, x: Array, inner: int, terms: Array, act: int, grad: Array, dx: Array
) -> None:
    for task in prange(tasks):
        _input_gradient(np.int64(task), tasks, x, inner, terms, act, grad, dx)


def _plan(x: Tensor, terms: Tensor) -> tuple[int, int, Tensor, int, Array]:
    """The leading arguments of a launch: tasks, elements, x, inner, and the terms' table."""
    inner, table = inner_size(x), terms.numpy()
    if inner == 1:
        table = np.tile(table, -(-_COLUMNS // x.shape[1]))
    return task_count(x.numel() // (_ROWS * table.shape[1])), x.numel(), x, inner, table


def _by_channel(sums: Array, channels: int) -> Array:
    return sums.sum(0).reshape(2, -1, channels).sum(1)


def first_values(x: Tensor) -> Tensor:
    """Each channel's first element, as float32."""
    return x.as_strided((x.shape[1],), (inner_size(x),)).float().contiguous()


def statistics(x: Tensor, sums: Array) -> Tensor:
    """Mean and variance, from each task's sums about `first_values`."""
    channels = x.shape[1]
    with np.errstate(all="ignore"):  # NaN and infinity pass through in silence, as in torch
        shift, square = _by_channel(sums, channels) / (x.numel() // channels)
        found = [first_values(x).numpy() + shift, np.maximum(square - shift * shift, 0)]
        return torch.from_numpy(np.array(found, np.float32))


def moments(x: Tensor) -> Tensor:
    """Each channel's mean and biased variance, as two rows."""
    plan = _plan(x, first_values(x)[None])
    sums = np.zeros((plan[0], 2, plan[-1].shape[1]))
    launch(_moments, _moments_threaded, *plan, sums)
    return statistics(x, sums)


def normalize(x: Tensor, terms: Tensor, act: int) -> Tensor:
    out = new(x)
    launch(_normalize, _normalize_threaded, *_plan(x, terms), act, out)
    return out


def gradient_sums(grad: Tensor, x: Tensor, terms: Tensor, act: int) -> Tensor:
    """Each channel's sums of g and of g * (x - mean), as two rows."""
    plan = _plan(x, terms)
    sums = np.zeros((plan[0], 2, plan[-1].shape[1]))
    launch(_gradient_sums, _gradient_sums_threaded, *plan, act, grad, sums)
    with np.errstate(all="ignore"):
        return torch.from_numpy(_by_channel(sums, x.shape[1])).float()


def input_gradient(grad: Tensor, x: Tensor, terms: Tensor, act: int) -> Tensor:
    dx = new(x)
    launch(_input_gradient, _input_gradient_threaded, *_plan(x, terms), act, grad, dx)
    return dx
