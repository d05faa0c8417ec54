"""Attention, a block of queries at a time. The backward pass computes the weights again.

A task takes one head of one sequence. It copies the keys and values into strips of 16 columns, as
`product` reads them. Under a causal mask, a block leaves out the keys that none of its rows sees.

Each tensor comes with its strides, by sequence, head, row and column. `sizes` is the number of
heads, queries and keys, the width of the keys and of the values, and whether it is causal.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels.jit import ZERO, Array, helper, jit
from perfnb.kernels.matmul.blocks import clear, product, to_strips
from perfnb.kernels.simd import (
    LANES,
    choose,
    exp,
    is_given,
    largest,
    load,
    load_first,
    maximum,
    null,
    padded,
    splat,
    store,
    total,
)
from perfnb.kernels.tasks import Pointer, launch

_BLOCK = 48
_NEVER = np.float32(-np.inf)
_Q, _K, _V, _BIAS, _GRAD = range(0, 20, 4)


def _rounded(size: int) -> int:
    return -(-size // LANES) * LANES


rounded = helper(inline=True)(_rounded)


@helper(inline=True)
def _head(tensor: Pointer, strides: Any, which: int, task: int, heads: int) -> Any:
    """Return a matrix: its first element and its two strides."""
    first = tensor + (task // heads * strides[which] + task % heads * strides[which + 1])
    return first, strides[which + 2], strides[which + 3]


@helper()
def _packed(matrix: Any, rows: int, columns: int, transposed: bool, out: Pointer) -> Pointer:
    """Copy a matrix, or its transpose. Returns the end of the copy."""
    source, down, across = matrix
    if transposed:
        down, across, rows, columns = across, down, columns, rows
    to_strips(source, down, across, rows, columns, out)
    return out + rounded(columns) * rows


@helper()
def _times(
    matrix: Any, strips: Any, height: int, out: Any, pitch: int, size: Any, add: bool
) -> None:
    """Multiply by a matrix in `strips` of that `height`. `size` is rows, depth and columns."""
    (a, down, along), (rows, depth, columns) = matrix, size
    for j in range(0, columns, LANES):
        b, to = strips + j * height, out + j
        start = to if add else null()
        product(a, down, along, b, LANES, to, pitch, start, pitch, rows, columns - j, depth, 1, 0)


@helper()
def _exponentials(row: Pointer, seen: int, columns: int, scale: Any, bias: Pointer) -> Any:
    """Turn scores into softmax's numerators, and return what to multiply those by.

    As in torch, a row with no key to attend to gets zeros.
    """
    top = splat(_NEVER)
    for j in range(0, columns, LANES):
        score = load(row + j) * scale
        if is_given(bias):
            score += load_first(bias + j, seen - j)
        if j + LANES > seen:
            score = padded(score, seen - j, _NEVER)
        store(row + j, score)
        top = maximum(top, score)
    highest, sums = largest(top), splat(0)
    for j in range(0, columns, LANES):
        value = exp(load(row + j) - (ZERO if highest == _NEVER else highest))
        store(row + j, value)
        sums += value
    whole = total(sums)
    return ZERO if whole == ZERO else np.float32(1) / whole


@jit()
def _attend(
    task: int,
    tasks: int,
    scratch: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    bias: Pointer,
    mask: Pointer,
    out: Pointer,
    strides: Any,
    sizes: Any,
    scales: Array,
) -> None:
    heads, queries, keys, width, v_width, is_causal = sizes
    pitch, scale, kept = rounded(keys) | LANES, scales[0], scales[1]
    first, down, along = _head(q, strides, _Q, task, heads)
    biases, bias_row, _ = _head(bias, strides, _BIAS, task, heads)
    v_strips = _packed(_head(k, strides, _K, task, heads), keys, width, True, scratch)
    weights = _packed(_head(v, strides, _V, task, heads), keys, v_width, False, v_strips)
    for top in range(0, queries, _BLOCK):
        rows = min(_BLOCK, queries - top)
        columns, block = (
            min(keys, top + rows) if is_causal else keys,
            (first + top * down, down, along),
        )
        _times(block, scratch, width, weights, pitch, (rows, width, rounded(columns)), False)
        for i in range(rows):
            row, flags = weights + i * pitch, mask + (task * queries + top + i) * keys
            seen = min(keys, top + i + 1) if is_causal else keys
            factor = splat(
                kept * _exponentials(row, seen, columns, scale, biases + (top + i) * bias_row)
            )
            for j in range(0, columns, LANES):
                store(row + j, load(row + j) * choose(flags + j, factor, splat(0)))
        to = out + (task * queries + top) * v_width
        _times((weights, pitch, 1), v_strips, keys, to, v_width, (rows, columns, v_width), False)


@jit()
def _gradients(
    task: int,
    tasks: int,
    scratch: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    bias: Pointer,
    mask: Pointer,
    grad: Pointer,
    dq: Pointer,
    dk: Pointer,
    dv: Pointer,
    strides: Any,
    sizes: Any,
    scales: Array,
) -> None:
    heads, queries, keys, width, v_width, is_causal = sizes
    pitch, scale, kept = rounded(keys) | LANES, scales[0], splat(scales[1])
    qs, ks = _head(q, strides, _Q, task, heads), _head(k, strides, _K, task, heads)
    grads = _head(grad, strides, _GRAD, task, heads)
    biases, bias_row, _ = _head(bias, strides, _BIAS, task, heads)
    k_strips = _packed(ks, keys, width, True, scratch)
    v_transposed = _packed(ks, keys, width, False, k_strips)
    weights = _packed(_head(v, strides, _V, task, heads), keys, v_width, True, v_transposed)
    slopes, strips = weights + _BLOCK * pitch, weights + 2 * _BLOCK * pitch
    dk, dv = dk + task * keys * width, dv + task * keys * v_width
    clear(dk, keys * width)
    clear(dv, keys * v_width)
    for top in range(0, queries, _BLOCK):
        rows = min(_BLOCK, queries - top)
        columns = min(keys, top + rows) if is_causal else keys
        block, grad_block = (qs[0] + top * qs[1], *qs[1:]), (grads[0] + top * grads[1], *grads[1:])
        _times(block, scratch, width, weights, pitch, (rows, width, rounded(columns)), False)
        size = rows, v_width, rounded(columns)
        _times(grad_block, v_transposed, v_width, slopes, pitch, size, False)
        for i in range(rows):
            row, slope = weights + i * pitch, slopes + i * pitch
            seen = min(keys, top + i + 1) if is_causal else keys
            share = _exponentials(row, seen, columns, scale, biases + (top + i) * bias_row)
            flags, means = mask + (task * queries + top + i) * keys, splat(0)
            for j in range(0, columns, LANES):
                means += load(row + j) * choose(flags + j, kept, splat(0)) * load(slope + j)
            mean = total(means) * share
            for j in range(0, columns, LANES):
                weight, noise = load(row + j) * share, choose(flags + j, kept, splat(0))
                store(slope + j, weight * scale * (load(slope + j) * noise - mean))
                store(row + j, weight * noise)
        to = dq + (task * queries + top) * width
        _times((slopes, pitch, 1), k_strips, keys, to, width, (rows, columns, width), False)
        _packed(block, rows, width, False, strips)
        _times((slopes, 1, pitch), strips, rows, dk, width, (columns, rows, width), True)
        _packed(grad_block, rows, v_width, False, strips)
        _times((weights, 1, pitch), strips, rows, dv, v_width, (columns, rows, v_width), True)


def _run(kernel: Any, saved: Any, options: Any, grad: Tensor, *results: Tensor) -> None:
    (q, k, v, bias, mask), (p, is_causal, scale) = saved, options
    (batch, heads, queries, width), (keys, v_width) = q.shape, v.shape[2:]
    bias_strides = (0,) * 4 if bias is None else bias.stride()
    strides = *q.stride(), *k.stride(), *v.stride(), *bias_strides, *grad.stride()
    sizes, scales = (heads, queries, keys, width, v_width, is_causal), (scale, 1 / (1 - p))
    pitch, widest = _rounded(keys) + LANES, _rounded(max(width, v_width))
    args = *saved, grad, *results, strides, sizes, np.array(scales, np.float32)
    scratch = (3 * widest + 2 * _BLOCK) * pitch + _BLOCK * widest
    launch(kernel, batch * heads, mask.numel(), *args, scratch=scratch)


def forward(saved: Any, options: Any) -> Tensor:
    """`saved` is the queries, keys, values, additive mask and dropout's mask."""
    out = saved[0].new_empty(*saved[0].shape[:3], saved[2].shape[3])
    _run(_attend, saved, options, out)
    return out


def backward(grad: Tensor, saved: Any, options: Any) -> list[Tensor]:
    found = [torch.empty_like(t, memory_format=torch.contiguous_format) for t in saved[:3]]
    _run(_gradients, saved, options, grad, *found)
    return found
