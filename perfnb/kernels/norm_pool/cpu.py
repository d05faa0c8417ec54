"""CPU kernels of the fused block, on channels-last float32.

Batch norm and ReLU are monotonic in each channel, rising or falling with the sign of its weight.
So the winner of a pool window is known before the statistics are, and the input is read once
forward (`scan`) and once backward (`input_gradient`). The other two passes see only the winners,
a quarter of the data.

Arrays are flat or (rows, width × channels). Offsets are unsigned, which spares the check for
negative indices and lets the channel loops vectorise. A task is a band of rows.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import prange, uint64

from perfnb.kernels.jit import jit

Array = npt.NDArray[Any]
ZERO: Any = np.float32(0)


@jit()
def _beats(value: float, best: float, sign: float) -> bool:
    """As in torch: the first of equals stays, and NaN wins."""
    return (value * sign > best * sign) | (value != value)


@jit()
def scan(
    task: int, tasks: int, x: Array, h: int, w: int, sign: Array, winners: Array, sums: Array
) -> None:
    """Find each window's winner, and sum (x - x[0]) and its square by channel into sums[task]."""
    c = uint64(sign.size)
    pairs = (h + 1) // 2
    total = x.size // (h * w * sign.size) * pairs
    stride = uint64(w) * c
    # Within two rows the sums are float32, about a pivot from those rows so that a large mean
    # cannot cancel the variance. Across rows they are float64.
    pivot, first, second = np.empty(c, x.dtype), np.empty(c, x.dtype), np.empty(c, x.dtype)
    for pair in range(task * total // tasks, (task + 1) * total // tasks):
        image, row = pair // pairs, pair % pairs
        top = uint64(image * h + 2 * row) * stride
        rows = min(2, h - 2 * row)
        windows = w // 2 if rows == 2 else 0
        for k in range(c):
            pivot[k], first[k], second[k] = x[top + k], ZERO, ZERO
        for window in range(windows):
            at = top + uint64(2 * window) * c
            out = uint64((image * (h // 2) + row) * windows + window) * c
            for k in range(c):
                v0, v1 = x[at + k], x[at + c + k]
                v2, v3 = x[at + stride + k], x[at + stride + c + k]
                best = v1 if _beats(v1, v0, sign[k]) else v0
                best = v2 if _beats(v2, best, sign[k]) else best
                best = v3 if _beats(v3, best, sign[k]) else best
                winners[out + k] = best
            for k in range(c):
                p = pivot[k]
                d0, d1 = x[at + k] - p, x[at + c + k] - p
                d2, d3 = x[at + stride + k] - p, x[at + stride + c + k] - p
                first[k] += d0 + d1 + d2 + d3
                second[k] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
        for down in range(rows):  # an odd last row or column is in no window, but counts
            for column in range(2 * windows, w):
                at = top + uint64(down * w + column) * c
                for k in range(c):
                    d = x[at + k] - pivot[k]
                    first[k] += d
                    second[k] += d * d
        for k in range(c):
            shift = np.float64(pivot[k]) - np.float64(x[k])
            sums[task, 0, k] += first[k] + rows * w * shift
            sums[task, 1, k] += second[k] + shift * (2.0 * first[k] + rows * w * shift)


@jit()
def activate(task: int, tasks: int, winners: Array, affine: Array, out: Array) -> None:
    """out = relu((winner - mean) * scale + bias); `affine` holds those three rows."""
    mean, scale, bias = affine[0], affine[1], affine[2]
    c = uint64(mean.size)
    total = winners.size // mean.size
    for pixel in range(task * total // tasks, (task + 1) * total // tasks):
        at = uint64(pixel) * c
        for k in range(c):
            y = _normalized(winners[at + k], mean[k], scale[k], bias[k])
            out[at + k] = ZERO if y <= ZERO else y


@jit()
def reduce_gradient(
    task: int, tasks: int, grad: Array, winners: Array, affine: Array, sums: Array
) -> None:
    """Sum g and g * (winner - mean) by channel into sums[task], g being `grad` after the ReLU."""
    mean, scale, bias = affine[0], affine[1], affine[2]
    c = uint64(mean.size)
    total = winners.size // mean.size
    first, second = np.zeros(c, grad.dtype), np.zeros(c, grad.dtype)
    stop = (task + 1) * total // tasks
    for start in range(task * total // tasks, stop, 64):
        for pixel in range(start, min(start + 64, stop)):
            at = uint64(pixel) * c
            for k in range(c):
                v, g = winners[at + k], grad[at + k]
                g = ZERO if _normalized(v, mean[k], scale[k], bias[k]) <= ZERO else g
                first[k] += g
                second[k] += g * (v - mean[k])
        for k in range(c):
            sums[task, 0, k] += first[k]
            sums[task, 1, k] += second[k]
            first[k], second[k] = ZERO, ZERO


@jit()
def input_gradient(
    task: int, tasks: int, x: Array, h: int, w: int, grad: Array, terms: Array, dx: Array
) -> None:
    """dx = offset + slope * (x - mean), plus scale * g at each winner.

    `terms` has the rows mean, scale, bias, sign, offset and slope.
    """
    channels = terms.shape[1]
    c = uint64(channels)
    t = terms.reshape(-1)
    pairs = (h + 1) // 2
    total = x.size // (h * w * channels) * pairs
    stride = uint64(w) * c
    for pair in range(task * total // tasks, (task + 1) * total // tasks):
        image, row = pair // pairs, pair % pairs
        top = uint64(image * h + 2 * row) * stride
        rows = min(2, h - 2 * row)
        windows = w // 2 if rows == 2 else 0
        for window in range(windows):
            at = top + uint64(2 * window) * c
            out = uint64((image * (h // 2) + row) * windows + window) * c
            for k in range(c):
                mean, scale, bias = t[k], t[c + k], t[uint64(2) * c + k]
                sign, offset, slope = (
                    t[uint64(3) * c + k],
                    t[uint64(4) * c + k],
                    t[uint64(5) * c + k],
                )
                v0, v1 = x[at + k], x[at + c + k]
                v2, v3 = x[at + stride + k], x[at + stride + c + k]
                won1 = _beats(v1, v0, sign)
                best = v1 if won1 else v0
                won2 = _beats(v2, best, sign)
                best = v2 if won2 else best
                won3 = _beats(v3, best, sign)
                best = v3 if won3 else best
                g = grad[out + k] * scale
                g = ZERO if _normalized(best, mean, scale, bias) <= ZERO else g
                g3, g = (g if won3 else ZERO), (ZERO if won3 else g)
                g2, g = (g if won2 else ZERO), (ZERO if won2 else g)
                g1, g0 = (g if won1 else ZERO), (ZERO if won1 else g)
                dx[at + k] = g0 + _spread(v0, mean, offset, slope)
                dx[at + c + k] = g1 + _spread(v1, mean, offset, slope)
                dx[at + stride + k] = g2 + _spread(v2, mean, offset, slope)
                dx[at + stride + c + k] = g3 + _spread(v3, mean, offset, slope)
        for down in range(rows):
            for column in range(2 * windows, w):
                at = top + uint64(down * w + column) * c
                for k in range(c):
                    dx[at + k] = _spread(x[at + k], terms[0, k], terms[4, k], terms[5, k])


@jit(exact=True)
def _normalized(value: float, mean: float, scale: float, bias: float) -> float:
    # Exact, so that forward and backward agree on which side of zero a value is.
    return (value - mean) * scale + bias


@jit()
def _spread(value: float, mean: float, offset: float, slope: float) -> float:
    """The gradient that reaches a value through the batch's statistics; none in eval mode."""
    return offset + (ZERO if slope == ZERO else slope * (value - mean))


@jit(parallel=True)
def scan_threaded(
    tasks: int, x: Array, h: int, w: int, sign: Array, winners: Array, sums: Array
) -> None:
    for task in prange(tasks):
        scan(np.int64(task), tasks, x, h, w, sign, winners, sums)


@jit(parallel=True)
def activate_threaded(tasks: int, winners: Array, affine: Array, out: Array) -> None:
    for task in prange(tasks):
        activate(np.int64(task), tasks, winners, affine, out)


@jit(parallel=True)
def reduce_gradient_threaded(
    tasks: int, grad: Array, winners: Array, affine: Array, sums: Array
) -> None:
    for task in prange(tasks):
        reduce_gradient(np.int64(task), tasks, grad, winners, affine, sums)


@jit(parallel=True)
def input_gradient_threaded(
    tasks: int, x: Array, h: int, w: int, grad: Array, terms: Array, dx: Array
) -> None:
    for task in prange(tasks):
        input_gradient(np.int64(task), tasks, x, h, w, grad, terms, dx)
