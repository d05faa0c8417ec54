"""The fused block on CUDA, in three launches each way and with no torch ops but allocations.

Forward, `sum_moments` (or `pool_and_sum_moments`) reduces slices of each channel,
`finish_statistics` merges the slices and updates the running statistics, and `write_output`
normalises. Backward has the same steps: `sum_gradients`, `finish_gradients`, and `write_gradient`
(or `write_pooled_gradient`). `quads` says which thread takes which elements.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import ONE, ZERO, cuda, index, load, offset, split, store
from perfnb.kernels.layouts import new
from perfnb.kernels.norm import formulas, quads
from perfnb.kernels.norm.cuda_sums import SHARED, reduce_slices, write_moments, write_slice
from perfnb.kernels.norm.quads import addresses, load_four, origin, patch, quad, share_of
from perfnb.kernels.pool.cuda import winner
from perfnb.kernels.pool.window import pooled_shape, taps

_HAS_WEIGHT, _HAS_BIAS, _HAS_RESIDUAL = 1, 2, 4

activated, passed = map(gpu.device_function, formulas.using(math.exp))
spread = gpu.device_function(formulas.spread)


@gpu.device_function
def _terms(stats: Any, weight: Any, bias: Any, given: int, eps: Any, c: int, k: int) -> Any:
    """Channel `k`'s mean, scale (weight / deviation), bias and 1 / deviation."""
    inv_std = ONE / np.float32(math.sqrt(load(stats, c + k) + eps))
    scale = inv_std * load(weight, k) if given & _HAS_WEIGHT else inv_std
    return load(stats, k), scale, load(bias, k) if given & _HAS_BIAS else ZERO, inv_std


@gpu.device_function
def _store_gradients(dx: Any, at: Any, g: Any, v: Any, terms: Any, line: Any, act: int) -> None:
    mean, scale, shift, _ = terms
    for i in range(4):
        direct = passed(g[i], v[i], mean, scale, shift, act) * scale
        store(dx, at[i], direct + spread(v[i], mean, line[0], line[1]))


def sum_moments(x: Any, plan: Any, parts: Any) -> None:
    shared = cuda.shared.array(SHARED, np.float32)
    k, number, step = share_of(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)
    sums = ZERO, ZERO, ZERO, ZERO
    while number < plan[3]:
        at = quad(plan, k, number)
        counted = True, at[1] != at[0], at[2] != at[0], at[3] != at[0]
        sums = quads.tally(sums, load_four(x, at), counted)
        number = index(number + step)
    write_moments(shared, sums, plan, parts)


@cache
def _pooling_kernel(window: tuple[int, ...]) -> gpu.Kernel:
    """A patch takes the windows that start in it, if padding is left aside: one at stride 2."""
    sh, sw = window[1], window[5]
    down, across = -(-2 // sh), -(-2 // sw)

    def pool_and_sum_moments(
        x: Any, weight: Any, given: int, plan: Any, sizes: Any, best: Any, places: Any, parts: Any
    ) -> None:
        shared = cuda.shared.array(SHARED, np.float32)
        k, number, step = share_of(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)
        (h, w, oh, ow, _, _), depth = sizes, plan[1]
        gain = load(weight, k) if given & _HAS_WEIGHT else ONE
        sign = ONE if gain > ZERO else -ONE if gain < ZERO else ZERO
        sums = ZERO, ZERO, ZERO, ZERO
        while number < plan[3]:
            image, top, left, four = patch(sizes, number)
            start, out = origin(plan, image, k, plan[2]), origin(plan, image, k, oh * ow)
            y0, y1, x0, x1 = top < h, index(top + 1) < h, left < w, index(left + 1) < w
            counted = y0 & x0, y0 & x1, y1 & x0, y1 & x1
            sums = quads.tally(sums, load_four(x, addresses(start, depth, four)), counted)
            for i in range(down):
                row = index(split(top + sh - 1, sh)[0] + i)
                for j in range(across):
                    column = index(split(left + sw - 1, sw)[0] + j)
                    mine = (index(row * sh - top) < 2) & (index(column * sw - left) < 2)
                    if mine & (row < oh) & (column < ow):
                        value, place = winner(x, start, h, w, depth, window, row, column, sign)
                        at = offset(out, offset(column, row, ow), depth)
                        store(best, at, value)
                        places[at] = place
            number = index(number + step)
        write_moments(shared, sums, plan, parts)

    return pool_and_sum_moments


def finish_statistics(
    parts: Any, slices: int, stats: Any, mean: Any, var: Any, tracking: int, momentum: Any
) -> None:
    shared = cuda.shared.array(SHARED, np.float32)
    n, a, b = reduce_slices(shared, parts, slices, True)
    if cuda.threadIdx.x == 0:
        k, b = cuda.blockIdx.x, ZERO if b < ZERO else b
        stats[k], stats[cuda.gridDim.x + k] = a, b / n
        if tracking:
            store(mean, k, load(mean, k) * (ONE - momentum) + a * momentum)
            store(var, k, load(var, k) * (ONE - momentum) + b / (n - ONE) * momentum)


def write_output(
    x: Any,
    stats: Any,
    weight: Any,
    bias: Any,
    given: int,
    eps: Any,
    act: int,
    plan: Any,
    residual: Any,
    out: Any,
) -> None:
    k, number, step = share_of(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)
    mean, scale, shift, _ = _terms(stats, weight, bias, given, eps, plan[0], k)
    while number < plan[3]:
        at = quad(plan, k, number)
        v = load_four(x, at)
        for i in range(4):
            added = shift + load(residual, at[i]) if given & _HAS_RESIDUAL else shift
            store(out, at[i], activated(v[i], mean, scale, added, act))
        number = index(number + step)


def sum_gradients(
    x: Any,
    stats: Any,
    weight: Any,
    bias: Any,
    given: int,
    eps: Any,
    act: int,
    plan: Any,
    grad: Any,
    parts: Any,
) -> None:
    """Sum g and g * (x - mean) / deviation, g being the gradient in front of the activation."""
    shared = cuda.shared.array(SHARED, np.float32)
    k, number, step = share_of(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)
    mean, scale, shift, inv_std = _terms(stats, weight, bias, given, eps, plan[0], k)
    total = moment = ZERO
    while number < plan[3]:
        at = quad(plan, k, number)
        v, incoming = load_four(x, at), load_four(grad, at)
        for i in range(4):
            g, counted = passed(incoming[i], v[i], mean, scale, shift, act), at[i] != at[0]
            if counted | (i == 0):
                total, moment = total + g, moment + g * (v[i] - mean)
        number = index(number + step)
    write_slice(shared, ZERO, total, moment * inv_std, plan, False, parts)


def finish_gradients(
    parts: Any, slices: int, share: Any, d_weight: Any, d_bias: Any, means: Any
) -> None:
    """`share` is 1 / a channel's elements, or 0 in eval mode. `means` gets the sums times it."""
    shared = cuda.shared.array(SHARED, np.float32)
    _, total, moment = reduce_slices(shared, parts, slices, False)
    if cuda.threadIdx.x == 0:
        k = cuda.blockIdx.x
        store(d_weight, k, moment)
        store(d_bias, k, total)
        means[2 * k] = total * share if share > ZERO else ZERO  # the sums may be NaN
        means[2 * k + 1] = moment * share if share > ZERO else ZERO


@gpu.device_function
def _line(means: Any, terms: Any, k: int) -> Any:
    """The offset and slope of `formulas.spread`."""
    return -terms[1] * means[2 * k], -terms[1] * means[2 * k + 1] * terms[3]


def write_gradient(
    x: Any,
    stats: Any,
    weight: Any,
    bias: Any,
    given: int,
    eps: Any,
    act: int,
    plan: Any,
    grad: Any,
    means: Any,
    dx: Any,
) -> None:
    k, number, step = share_of(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)
    terms = _terms(stats, weight, bias, given, eps, plan[0], k)
    line = _line(means, terms, k)
    while number < plan[3]:
        at = quad(plan, k, number)
        _store_gradients(dx, at, load_four(grad, at), load_four(x, at), terms, line, act)
        number = index(number + step)


@cache
def _pooled_gradient_kernel(window: tuple[int, ...]) -> gpu.Kernel:
    """A patch gathers the gradients of the windows that it won, which needs no atomics."""
    _, sh, ph, _, _, sw, pw, _ = window
    down, across = quads.most_windows(*window[:4]), quads.most_windows(*window[4:])

    def write_pooled_gradient(
        x: Any,
        stats: Any,
        weight: Any,
        bias: Any,
        given: int,
        eps: Any,
        act: int,
        plan: Any,
        sizes: Any,
        places: Any,
        grad: Any,
        means: Any,
        dx: Any,
    ) -> None:
        k, number, step = share_of(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)
        (h, w, oh, ow, _, _), depth = sizes, plan[1]
        terms = _terms(stats, weight, bias, given, eps, plan[0], k)
        line = _line(means, terms, k)
        while number < plan[3]:
            image, top, left, four = patch(sizes, number)
            at = addresses(origin(plan, image, k, plan[2]), depth, four)
            v, out = load_four(x, at), origin(plan, image, k, oh * ow)
            g0 = g1 = g2 = g3 = ZERO
            for i in range(down):
                row = index(split(top + 1 + ph, sh)[0] - i)
                for j in range(across):
                    column = index(split(left + 1 + pw, sw)[0] - j)
                    if (row >= 0) & (row < oh) & (column >= 0) & (column < ow):
                        pooled = offset(out, offset(column, row, ow), depth)
                        place, g = places[pooled], load(grad, pooled)
                        g0 += g if place == four[0] else ZERO
                        g1 += g if place == four[1] else ZERO
                        g2 += g if place == four[2] else ZERO
                        g3 += g if place == four[3] else ZERO
            if (top < h) & (left < w):
                _store_gradients(dx, at, (g0, g1, g2, g3), v, terms, line, act)
            number = index(number + step)

    return write_pooled_gradient


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _layer(
    stats: Tensor, weight: Any, bias: Any, eps: float, activation: int, adds: bool = False
) -> tuple[Any, ...]:
    """The arguments that kernels share. `stats` stands in for a vector that is not given."""
    given = (
        _HAS_WEIGHT * (weight is not None) + _HAS_BIAS * (bias is not None) + _HAS_RESIDUAL * adds
    )
    weight, bias = stats if weight is None else weight, stats if bias is None else bias
    return stats, weight, bias, given, float(eps), activation


def measure(
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    window: list[int],
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    stats = _floats(x, 2, x.shape[1]) if training else _floats(x, 0)
    if window:
        (plan, sizes), shape = quads.patch_plan_for(x, window), pooled_shape(x.shape, window)
        winners, places = new(x, shape), new(x, shape, torch.int32)
        parts, kernel = _floats(x, plan.channels, plan.slices, 3), _pooling_kernel(taps(window))
        gain = (parts, 0) if weight is None else (weight, _HAS_WEIGHT)
        gpu.launch(kernel, plan.blocks, x, *gain, plan, sizes, winners, places, parts)
    else:
        winners, places = x.new_empty(0), x.new_empty(0, dtype=torch.int32)
        if not training:
            return stats, winners, places
        plan = quads.plan_for(x)
        parts = _floats(x, plan.channels, plan.slices, 3)
        gpu.launch(sum_moments, plan.blocks, x, plan, parts)
    if training:
        running = (stats, stats, 0) if running_mean is None else (running_mean, running_var, 1)
        args = parts, plan.slices, stats, *running, float(momentum)
        gpu.launch(finish_statistics, plan.channels, *args)
    return stats, winners, places


def normalize(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    eps: float,
    activation: int,
    residual: Tensor | None = None,
) -> Tensor:
    plan, out = quads.plan_for(source), new(source)
    layer = _layer(stats, weight, bias, eps, activation, residual is not None)
    added = stats if residual is None else residual
    gpu.launch(write_output, plan.blocks, source, *layer, plan, added, out)
    return out


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    source: Tensor,
    places: Tensor,
    eps: float,
    activation: int,
    window: list[int],
    training: bool,
    need_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    plan, layer = quads.plan_for(source), _layer(stats, weight, bias, eps, activation)
    c = plan.channels
    parts, means = _floats(x, c, plan.slices, 3), _floats(x, c, 2)
    d_weight, d_bias = (_floats(x, c) if t is None else t.new_empty(c) for t in (weight, bias))
    share = c / x.numel() if training else 0.0
    gpu.launch(sum_gradients, plan.blocks, source, *layer, plan, grad, parts)
    gpu.launch(finish_gradients, c, parts, plan.slices, share, d_weight, d_bias, means)
    if not need_dx:
        return x.new_empty(0), d_weight, d_bias
    dx = new(x)
    if window:
        (plan, sizes), kernel = (
            quads.patch_plan_for(x, window),
            _pooled_gradient_kernel(taps(window)),
        )
        gpu.launch(kernel, plan.blocks, x, *layer, plan, sizes, places, grad, means, dx)
    else:
        gpu.launch(write_gradient, plan.blocks, x, *layer, plan, grad, means, dx)
    return dx, d_weight, d_bias
