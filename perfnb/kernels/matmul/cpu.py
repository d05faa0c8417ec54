"""A matrix product for any strides. It also copies images between NCHW and channels-last."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from perfnb.kernels.jit import jit
from perfnb.kernels.layouts import is_dense, new
from perfnb.kernels.matmul.blocks import ROWS, product, copy, to_strips
from perfnb.kernels.simd import LANES, is_given, null
from perfnb.kernels.tasks import Pointer, launch, task_count

_DEPTH, _WIDTH, _HEIGHT = 256, 256, 48
"""A strip of `b` then fits the L1 cache, and its block fits L2 beside a band of `a`."""
_PITCH = _HEIGHT + 8
_FEWEST_TASKS = 16


@jit()
def _multiply(
    task: int,
    tasks: int,
    strips: Pointer,
    a: Pointer,
    b: Pointer,
    bias: Pointer,
    out: Pointer,
    sizes: Any,
    strides: Any,
    split: Any,
) -> None:
    """A task takes a range of rows, of columns and of the sum. Each range of the sum has a copy."""
    (m, n, k), (a_row, a_step, b_step, b_column), (height, width, reach) = sizes, strides, split
    rest, column = divmod(task, -(-n // width))
    part, row = divmod(rest, -(-m // height))
    left, end, band = column * width, min(k, (part + 1) * reach), strips + _DEPTH * _WIDTH
    columns, bottom = min(width, n - left), min(m, (row + 1) * height)
    for first in range(part * reach, end, _DEPTH):
        depth, is_first = min(_DEPTH, end - first), first == part * reach
        to_strips(b + (first * b_step + left * b_column), b_step, b_column, depth, columns, strips)
        # With few rows at a time, `a` and the result stream in the order of their memory.
        step = ROWS if a_step == 1 else _HEIGHT
        for top in range(row * height, bottom, step):
            rows, source = min(step, bottom - top), a + (top * a_row + first * a_step)
            down, along = a_row, a_step
            if a_step > _DEPTH:
                copy(source, a_row, a_step, band, 1, _PITCH, rows, depth, False)
                source, down, along = band, 1, _PITCH
            for j in range(0, columns, LANES):
                c = out + ((part * m + top) * n + left + j)
                start, start_row = c, n
                if is_first:
                    start, start_row = bias + (left + j) if is_given(bias) else null(), 0
                strip, lanes = strips + j * depth, columns - j
                product(
                    source, down, along, strip, LANES, c, n, start, start_row, rows, lanes, depth, 1, 0
                )  # fmt: skip


def _pieces(size: int, count: int, unit: int) -> tuple[int, int]:
    """Cut `size` into about `count` pieces, in multiples of `unit`. Return their size and number."""
    piece = -(-size // (count * unit)) * unit
    return piece, -(-size // piece)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + bias`. The memory of `out` must be dense, and is filled row by row."""
    (m, k), n = a.shape, b.shape[1]
    width, across = _pieces(n, -(-n // _WIDTH), LANES)
    wanted = -(-_FEWEST_TASKS // across)
    # With a small result, more tasks come from splitting the sum.
    is_long = bias is None and out is None and k >= 4 * max(m, _DEPTH)
    reach, parts = _pieces(k, min(wanted, k // m) if is_long else 1, _DEPTH)
    height, down = _pieces(m, max(1, min(-(-wanted // parts), m // (4 * _HEIGHT))), _HEIGHT)
    found = new(a, (parts * m, n), packed=False) if out is None else out
    args = a, b, bias, found, (m, n, k), (*a.stride(), *b.stride()), (height, width, reach)
    scratch = _DEPTH * (_WIDTH + _PITCH)
    launch(_multiply, parts * down * across, m * n * k >> 4, *args, scratch=scratch)
    return found if parts == 1 else found.view(parts, m, n).sum(0)


@jit()
def _transpose(task: int, tasks: int, x: Pointer, out: Pointer, sizes: Any) -> None:
    """Transpose each of some matrices, in bands across its longer side."""
    count, rows, columns = sizes
    tall, wide = (64, columns) if rows > columns else (rows, 64)
    bands = -(-max(rows, columns) // 64)
    for piece in range(task * count * bands // tasks, (task + 1) * count * bands // tasks):
        matrix, band = divmod(piece, bands)
        top, left = (64 * band, 0) if rows > columns else (0, 64 * band)
        source = x + ((matrix * rows + top) * columns + left)
        target = out + ((matrix * columns + left) * rows + top)
        size = min(tall, rows - top), min(wide, columns - left)
        copy(source, columns, 1, target, 1, rows, size[0], size[1], False)


def in_layout(x: Tensor, packed: bool) -> Tensor:
    """Float32 images as a dense tensor in that layout, copied only if they must be."""
    if is_dense(x, packed):
        # With one channel or one pixel, only the strides differ between the layouts.
        _, c, h, w = x.shape
        strides = (c * h * w, 1, w * c, c) if packed else (c * h * w, h * w, w, 1)
        return x if x.stride() == strides else x.as_strided(x.shape, strides).detach()
    out = new(x, packed=packed)
    if not is_dense(x, not packed):
        return out.copy_(x)
    n, c, h, w = x.shape
    sizes = (n, c, h * w) if packed else (n, h * w, c)
    launch(_transpose, task_count(x.numel() >> 14), x.numel(), x, out, sizes)
    return out
