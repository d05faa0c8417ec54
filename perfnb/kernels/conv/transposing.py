"""Copies images between NCHW and channels-last, several times as fast as torch does."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from perfnb.kernels.jit import jit
from perfnb.kernels.layouts import is_dense, new
from perfnb.kernels.matmul.blocks import copy
from perfnb.kernels.tasks import Pointer, launch, task_count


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
