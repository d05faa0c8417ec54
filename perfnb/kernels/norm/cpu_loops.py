"""CPU kernels of batch norm.

`cpu_terms` describes `terms` and `sums`. `act` is an activation's code.

Each has two loops. With `inner` above 1 (NCHW) a run of that many elements shares one channel's
terms. With `inner` 1 (channels-last) a run is as long as a row of `terms`.
Offsets are unsigned, which spares the check for
negative indices. Sums are float32 over a short stretch, and float64 across stretches.
A pass that follows a reduction takes its bands backwards, as the last read are still cached.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import uint64
from torch import Tensor

from perfnb.kernels.jit import ZERO, Array, helper, jit, load, store
from perfnb.kernels.layouts import inner_size, new
from perfnb.kernels.norm import cpu_terms, formulas
from perfnb.kernels.simd import scalar_exp
from perfnb.kernels.streaming import fence, flush, is_large
from perfnb.kernels.tasks import Constant, launch, task_count

_PIECE = 256
_STRETCH = 2048
_ROWS = 128

activated, passed = map(helper(inline=True, exact=True), formulas.using(scalar_exp))
spread = helper(inline=True)(formulas.spread)


@helper()
def _band(task: int, tasks: int, size: int, run: int) -> tuple[int, int]:
    """Return the range of contiguous runs that a task processes."""
    runs = (size + run - 1) // run
    return task * runs // tasks, (task + 1) * runs // tasks


@jit()
def _moments(task: int, tasks: int, x: Array, inner: int, channels: int, sums: Array) -> None:
    """Sum (x - its channel's first element) and the square. Local pivots avoid cancellation."""
    width = _cleared(sums, task)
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
                k = run % width
                _recentre(sums, task, k, load(x, k * inner), pivot, total, square, count)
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
            for j in range(uint64(min(width, size - start))):
                d = load(x, at + j) - pivots[j]
                totals[j] += d
                squares[j] += d * d
        rows, rest = divmod(size, width)
        for start in range(0, min(width, size), channels):
            for k in range(channels):
                i = start + k
                count = rows + (i < rest)
                _recentre(sums, task, i, load(x, k), pivots[i], totals[i], squares[i], count)


@helper()
def _cleared(sums: Array, task: int) -> int:
    """Zero a task's sums, and return their width."""
    for k in range(sums.shape[2]):
        sums[task, 0, k] = sums[task, 1, k] = 0
    return int(sums.shape[2])


@helper(inline=True)
def _recentre(
    sums: Array, task: int, k: int, origin: Any, pivot: Any, total: Any, square: Any, count: int
) -> None:
    shift = np.float64(pivot) - np.float64(origin)
    sums[task, 0, k] += total + count * shift
    sums[task, 1, k] += square + shift * (2.0 * total + count * shift)


@jit()
def _normalize(
    task: int,
    tasks: int,
    x: Array,
    inner: int,
    terms: Array,
    act: Constant,
    adds: Constant,
    residual: Array,
    out: Array,
) -> None:
    width = terms.shape[1]
    length, piece = (inner, _PIECE) if inner > 1 else (width, width)
    buffer = np.empty(piece, out.dtype) if is_large(out) else out
    first, last = _band(tasks - 1 - task, tasks, x.size, length)
    for run in range(first, last):
        end, k = min((run + 1) * length, x.size), run % width
        for start in range(run * length, end, piece):
            at, count = uint64(start), uint64(min(piece, end - start))
            to = uint64(0) if is_large(x) else at
            if inner > 1:
                mean, scale, bias = terms[0, k], terms[1, k], terms[2, k]
                for i in range(count):
                    shift = bias + load(residual, at + i) if adds else bias
                    store(buffer, to + i, activated(load(x, at + i), mean, scale, shift, act))
            else:
                for i in range(count):
                    shift = terms[2, i] + load(residual, at + i) if adds else terms[2, i]
                    y = activated(load(x, at + i), terms[0, i], terms[1, i], shift, act)
                    store(buffer, to + i, y)
            if is_large(out):
                flush(buffer, 0, count, out, at)
    fence()


@jit()
def _gradient_sums(
    task: int,
    tasks: int,
    x: Array,
    inner: int,
    terms: Array,
    act: Constant,
    grad: Array,
    sums: Array,
) -> None:
    """Sum g and g * (x - mean), where g is the gradient at the activation's input."""
    width = _cleared(sums, task)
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
    task: int, tasks: int, x: Array, inner: int, terms: Array, act: Constant, grad: Array, dx: Array
) -> None:
    width = terms.shape[1]
    length, piece = (inner, _PIECE) if inner > 1 else (width, width)
    buffer = np.empty(piece, dx.dtype) if is_large(dx) else dx
    first, last = _band(tasks - 1 - task, tasks, x.size, length)
    for run in range(first, last):
        end, k = min((run + 1) * length, x.size), run % width
        for start in range(run * length, end, piece):
            at, count = uint64(start), uint64(min(piece, end - start))
            to = uint64(0) if is_large(x) else at
            if inner > 1:
                mean, scale, bias = terms[0, k], terms[1, k], terms[2, k]
                offset, slope = terms[3, k], terms[4, k]
                for i in range(count):
                    v = load(x, at + i)
                    g = passed(load(grad, at + i), v, mean, scale, bias, act)
                    store(buffer, to + i, g * scale + spread(v, mean, offset, slope))
            else:
                for i in range(count):
                    v, mean, scale = load(x, at + i), terms[0, i], terms[1, i]
                    g = passed(load(grad, at + i), v, mean, scale, terms[2, i], act)
                    store(buffer, to + i, g * scale + spread(v, mean, terms[3, i], terms[4, i]))
            if is_large(dx):
                flush(buffer, 0, count, dx, at)
    fence()


def _plan(x: Tensor, width: int) -> tuple[int, int, Tensor, int]:
    """The leading arguments of a launch: tasks, elements, x and inner."""
    size = x.numel()
    return task_count(size // max(1 << 15, 16 * width)), size, x, inner_size(x)


def moment_sums(x: Tensor) -> Array:
    width = cpu_terms.columns_for(x)
    plan = _plan(x, width)
    sums = np.empty((plan[0], 2, width))
    launch(_moments, *plan, x.shape[1], sums)
    return sums


def normalize(x: Tensor, terms: Array, act: int, residual: Tensor | None) -> Tensor:
    out, added = new(x), (False, x) if residual is None else (True, residual)
    launch(_normalize, *_plan(x, terms.shape[1]), terms, act, *added, out)
    return out


def gradient_sums(grad: Tensor, x: Tensor, terms: Array, act: int) -> Array:
    plan = _plan(x, terms.shape[1])
    sums = np.empty((plan[0], 2, terms.shape[1]))
    launch(_gradient_sums, *plan, terms, act, grad, sums)
    return sums


def input_gradient(grad: Tensor, x: Tensor, terms: Array, act: int) -> Tensor:
    dx = new(x)
    launch(_input_gradient, *_plan(x, terms.shape[1]), terms, act, grad, dx)
    return dx
