"""Batch norm's arithmetic on per-channel vectors. As torch ops it took longer than a small layer.

`terms` is a float32 table with a column per channel. For channels-last input the columns are
repeated, so that a loop along a row is long enough to vectorise. `sums` has two float64 rows of
the same width for each task.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels.jit import Array, helper, jit, load, store
from perfnb.kernels.layouts import inner_size
from perfnb.kernels.simd import is_given
from perfnb.kernels.tasks import Pointer, as_float, launch

MEAN, SCALE, BIAS, OFFSET, SLOPE, INVERSE_DEVIATION = range(6)
"""The rows of `terms`. The scale is weight / deviation; `formulas.spread` takes the next two."""
_FEWEST_COLUMNS, _MOST_COLUMNS, _STEP = 256, 1024, 32


def columns_for(x: Tensor) -> int:
    channels = x.shape[1]
    if inner_size(x) > 1:
        return channels
    whole_steps = math.lcm(channels, _STEP)
    unit = whole_steps if whole_steps <= _MOST_COLUMNS else channels
    return unit * -(-_FEWEST_COLUMNS // unit)


def _floats(vector: Tensor | None) -> Tensor | None:
    if vector is None or (vector.dtype is torch.float32 and vector.is_contiguous()):
        return vector
    return vector.float().contiguous()


@helper()
def _fold(sums: Array, channels: int) -> Array:
    found = np.zeros((2, channels))
    for task in range(len(sums)):
        for row in range(2):
            for start in range(0, sums.shape[2], channels):
                for k in range(np.uint64(channels)):
                    found[row, k] += sums[task, row, np.uint64(start) + k]
    return found


@jit(exact=True)
def _statistics(
    task: int,
    tasks: int,
    sums: Array,
    x: Array,
    inner: int,
    channels: int,
    stats: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    momentum: float,
) -> None:
    totals, count, share = _fold(sums, channels), x.size // channels, as_float(momentum)
    for k in range(channels):
        shift = totals[0, k] / count
        mean, var = load(x, k * inner) + shift, totals[1, k] / count - shift * shift
        stats[k], stats[channels + k] = mean, 0 if var < 0 else var
        if is_given(running_mean):
            unbiased = np.float64(stats[channels + k]) * count / (count - 1)
            store(running_mean, k, load(running_mean, k) * (1 - share) + mean * share)
            store(running_var, k, load(running_var, k) * (1 - share) + unbiased * share)


def statistics(x: Tensor, sums: Array, mean: Any, var: Any, momentum: float) -> Tensor:
    """Mean and biased variance, from sums about each channel's first element.

    They are also blended into the running `mean` and `var`, if those are given.
    """
    channels = x.shape[1]
    stats = x.new_empty((2, channels), dtype=torch.float32)
    launch(_statistics, 1, 0, sums, x, inner_size(x), channels, stats, mean, var, momentum)
    return stats


@jit(exact=True)
def _fill(
    task: int,
    tasks: int,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    channels: int,
    eps: float,
    terms: Array,
) -> None:
    for k in range(channels):
        inverse = np.float32(1) / np.sqrt(stats[channels + k] + np.float32(as_float(eps)))
        for column in range(k, terms.shape[1], channels):
            terms[MEAN, column], terms[INVERSE_DEVIATION, column] = stats[k], inverse
            terms[SCALE, column] = inverse * weight[k] if is_given(weight) else inverse
            terms[BIAS, column] = bias[k] if is_given(bias) else 0


def terms_for(
    x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Array:
    """The offset and slope are 0."""
    terms = np.zeros((6, columns_for(x)), np.float32)
    launch(_fill, 1, 0, _floats(stats), _floats(weight), _floats(bias), x.shape[1], eps, terms)
    return terms


@jit(exact=True)
def _gradients(
    task: int, tasks: int, sums: Array, count: int, terms: Array, d_weight: Array, d_bias: Array
) -> None:
    channels = d_bias.size
    totals = _fold(sums, channels)
    for k in range(channels):
        inverse = terms[INVERSE_DEVIATION, k]
        d_weight[k], d_bias[k] = totals[1, k] * inverse, totals[0, k]
        for column in range(k, terms.shape[1] if count else 0, channels):
            share = -terms[SCALE, k] / count
            terms[OFFSET, column] = share * totals[0, k]
            terms[SLOPE, column] = share * totals[1, k] * inverse * inverse


def gradients(x: Tensor, sums: Array, terms: Array, training: bool) -> list[Tensor]:
    """Return the weight's and the bias's. In training, also fill in the offset and slope."""
    found = [x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2)]
    launch(_gradients, 1, 0, sums, x.numel() // x.shape[1] * training, terms, *found)
    return found
