"""CPU kernel of crop-flip-normalise."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import prange, uint64

from perfnb.kernels.jit import jit

Array = npt.NDArray[Any]


@jit(exact=True)
def crop(
    task: int,
    tasks: int,
    images: Array,
    shape: Array,
    boxes: Array,
    mean: Array,
    std: Array,
    out: Array,
) -> None:
    """Write a band of output rows. `images` and `out` are flat, each in its own layout.

    `shape` is C, H, W, the crop's height and width, and whether input and output are channels-last.
    `boxes` has a row (image, top, left, flip) per crop. `mean` and `std` are repeated along one
    output row of all channels, so that every layout ends in the same contiguous loop.
    """
    c, h, w, height, width = shape[0], shape[1], shape[2], shape[3], shape[4]
    packed_in, packed_out = shape[5] != 0, shape[6] != 0
    in_channel, in_row, in_column = (1, w * c, c) if packed_in else (h * w, w, 1)
    line_channel, line_column = (1, c) if packed_out else (width, 1)
    line = np.empty(c * width, images.dtype)
    runs, run = (1, c * width) if packed_out else (c, width)
    total = len(boxes) * height
    for row in range(task * total // tasks, (task + 1) * total // tasks):
        n, y = row // height, row % height
        source_y, left, flip = boxes[n, 1] + y, boxes[n, 2], boxes[n, 3] != 0
        first, last = max(0, -left), min(width, w - left)  # the columns inside the image
        if source_y < 0 or source_y >= h:
            last = first
        if last - first < width:
            for i in range(line.size):
                line[i] = 0
        count = max(0, last - first)
        source = boxes[n, 0] * c * h * w + source_y * in_row + (left + first) * in_column
        target = (width - 1 - first if flip else first) * line_column
        if packed_in and packed_out and not flip:
            _copy(images, source, 1, line, target, 1, count * c)
        else:
            step = -line_column if flip else line_column
            for k in range(c):
                at, to = source + k * in_channel, target + k * line_channel
                _copy(images, at, in_column, line, to, step, count)
        for k in range(runs):
            begin, start = uint64(k * run), uint64(((n * runs + k) * height + y) * run)
            for j in range(uint64(run)):
                out[start + j] = (np.float32(line[begin + j]) - mean[begin + j]) / std[begin + j]


@jit()
def _copy(source: Array, at: int, stride: int, line: Array, to: int, step: int, n: int) -> None:
    # The common strides are spelt out, because only a constant stride vectorises.
    if stride == 1 and step == 1:
        for i in range(n):
            line[uint64(to + i)] = source[uint64(at + i)]
    elif stride == 1 and step == -1:
        for i in range(n):
            line[uint64(to - i)] = source[uint64(at + i)]
    elif stride == 3 and step == 1:
        for i in range(n):
            line[uint64(to + i)] = source[uint64(at + 3 * i)]
    elif stride == 3 and step == -1:
        for i in range(n):
            line[uint64(to - i)] = source[uint64(at + 3 * i)]
    else:
        for i in range(n):
            line[uint64(to + step * i)] = source[uint64(at + stride * i)]


@jit(parallel=True)
def crop_threaded(
    tasks: int, images: Array, shape: Array, boxes: Array, mean: Array, std: Array, out: Array
) -> None:
    for task in prange(tasks):
        crop(np.int64(task), tasks, images, shape, boxes, mean, std, out)
