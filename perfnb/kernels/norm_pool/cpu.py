"""Reads the input once in each direction. `norm` then processes only the windows' maxima.

Offsets are unsigned, which skips the check for negative indices and lets the channel loops
vectorise. A task is a band of row pairs.
"""

from __future__ import annotations

import numpy as np
from numba import uint64
from torch import Tensor

from perfnb.kernels.jit import ZERO, Array, helper, jit, load, store
from perfnb.kernels.layouts import new
from perfnb.kernels.norm.cpu_loops import passed, spread
from perfnb.kernels.norm.cpu_terms import SCALE
from perfnb.kernels.tasks import Constant, launch, task_count


@helper()
def _beats(value: float, best: float, sign: float) -> bool:
    """Compare as torch does: the first of equal values wins, and NaN beats every number."""
    return (value * sign > best * sign) | (value != value)


@jit()
def _scan(
    task: int, tasks: int, x: Array, h: int, w: int, sign: Array, winners: Array, sums: Array
) -> None:
    """Find each window's maximum, and sum (x - x[0]) and its square by channel into sums[task]."""
    c = uint64(sign.size)
    pairs = (h + 1) // 2
    total = x.size // (h * w * sign.size) * pairs
    stride = uint64(w) * c
    # Within two rows the sums are float32, about a pivot from those rows so that a large mean
    # cannot cancel the variance. Across rows they are float64.
    pivot, first, second = np.empty(c, np.float32), np.empty(c, np.float32), np.empty(c, np.float32)
    for pair in range(task * total // tasks, (task + 1) * total // tasks):
        image, row = pair // pairs, pair % pairs
        top = uint64(image * h + 2 * row) * stride
        rows = min(2, h - 2 * row)
        windows = w // 2 if rows == 2 else 0
        for k in range(c):
            pivot[k], first[k], second[k] = load(x, top + k), ZERO, ZERO
        for window in range(windows):
            at = top + uint64(2 * window) * c
            out = uint64((image * (h // 2) + row) * windows + window) * c
            for k in range(c):
                v0, v1 = load(x, at + k), load(x, at + c + k)
                v2, v3 = load(x, at + stride + k), load(x, at + stride + c + k)
                best = v1 if _beats(v1, v0, sign[k]) else v0
                best = v2 if _beats(v2, best, sign[k]) else best
                best = v3 if _beats(v3, best, sign[k]) else best
                store(winners, out + k, best)
            for k in range(c):
                p = pivot[k]
                d0, d1 = load(x, at + k) - p, load(x, at + c + k) - p
                d2, d3 = load(x, at + stride + k) - p, load(x, at + stride + c + k) - p
                first[k] += d0 + d1 + d2 + d3
                second[k] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
        for down in range(rows):  # an odd last row or column is in no window, but counts
            for column in range(2 * windows, w):
                at = top + uint64(down * w + column) * c
                for k in range(c):
                    d = load(x, at + k) - pivot[k]
                    first[k] += d
                    second[k] += d * d
        for k in range(c):
            shift = np.float64(pivot[k]) - np.float64(load(x, k))
            sums[task, 0, k] += first[k] + rows * w * shift
            sums[task, 1, k] += second[k] + shift * (2.0 * first[k] + rows * w * shift)


@jit()
def _input_gradient(
    task: int,
    tasks: int,
    x: Array,
    h: int,
    w: int,
    grad: Array,
    terms: Array,
    act: Constant,
    dx: Array,
) -> None:
    """Find the maxima again, which is cheaper than storing their indices.

    `terms` is the table of `norm.cpu_terms`, with the signs in its last row.
    """
    channels = terms.shape[1]
    c = uint64(channels)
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
                mean, scale, bias = terms[0, k], terms[1, k], terms[2, k]
                offset, slope, sign = terms[3, k], terms[4, k], terms[5, k]
                v0, v1 = load(x, at + k), load(x, at + c + k)
                v2, v3 = load(x, at + stride + k), load(x, at + stride + c + k)
                won1 = _beats(v1, v0, sign)
                best = v1 if won1 else v0
                won2 = _beats(v2, best, sign)
                best = v2 if won2 else best
                won3 = _beats(v3, best, sign)
                best = v3 if won3 else best
                g = passed(load(grad, out + k), best, mean, scale, bias, act) * scale
                g3, g = (g if won3 else ZERO), (ZERO if won3 else g)
                g2, g = (g if won2 else ZERO), (ZERO if won2 else g)
                g1, g0 = (g if won1 else ZERO), (ZERO if won1 else g)
                store(dx, at + k, g0 + spread(v0, mean, offset, slope))
                store(dx, at + c + k, g1 + spread(v1, mean, offset, slope))
                store(dx, at + stride + k, g2 + spread(v2, mean, offset, slope))
                store(dx, at + stride + c + k, g3 + spread(v3, mean, offset, slope))
        for down in range(rows):
            for column in range(2 * windows, w):
                at = top + uint64(down * w + column) * c
                for k in range(c):
                    v = load(x, at + k)
                    store(dx, at + k, spread(v, terms[0, k], terms[3, k], terms[4, k]))


def scan(x: Tensor, sign: Tensor) -> tuple[Tensor, Array]:
    """Return each window's maximum, and the sums for `cpu_terms.statistics`."""
    n, c, h, w = x.shape
    winners, tasks = new(x, (n, c, h // 2, w // 2)), task_count(x.numel() >> 13)
    sums = np.zeros((tasks, 2, c))
    launch(_scan, tasks, x.numel(), x, h, w, sign, winners, sums)
    return winners, sums


def input_gradient(grad: Tensor, x: Tensor, terms: Array, activation: int) -> Tensor:
    dx, table = new(x), terms[:, : x.shape[1]].copy()
    table[-1] = np.sign(table[SCALE])
    args = x, *x.shape[2:], grad, table, activation, dx
    launch(_input_gradient, task_count(x.numel() >> 13), x.numel(), *args)
    return dx
