"""CPU kernel of crop-flip-normalise."""

from __future__ import annotations

import numpy as np
from numba import uint64
from torch import Tensor

from perfnb.kernels.jit import Array, jit, load, store
from perfnb.kernels.layouts import is_packed
from perfnb.kernels.streaming import fence, flush
from perfnb.kernels.tasks import launch, task_count


@jit(exact=True)
def _crop(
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
    line, done = np.empty(c * width, np.float32), np.empty(c * width, out.dtype)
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
        elif packed_in and packed_out and c == 3:
            for i in range(count):
                for k in range(3):
                    line[uint64(target - 3 * i + k)] = load(images, uint64(source + 3 * i + k))
        else:
            step = -line_column if flip else line_column
            for k in range(c):
                at, to = source + k * in_channel, target + k * line_channel
                _copy(images, at, in_column, line, to, step, count)
        for j in range(uint64(line.size)):
            store(done, j, (line[j] - mean[j]) / std[j])
        for k in range(runs):
            flush(done, k * run, run, out, ((n * runs + k) * height + y) * run)
    fence()


@jit()
def _copy(source: Array, at: int, stride: int, line: Array, to: int, step: int, n: int) -> None:
    # The common strides are spelt out, because only a constant stride vectorises.
    if stride == 1 and step == 1:
        for i in range(n):
            line[uint64(to + i)] = load(source, uint64(at + i))
    elif stride == 1 and step == -1:
        for i in range(n):
            line[uint64(to - i)] = load(source, uint64(at + i))
    elif stride == 3 and step == 1:
        for i in range(n):
            line[uint64(to + i)] = load(source, uint64(at + 3 * i))
    elif stride == 3 and step == -1:
        for i in range(n):
            line[uint64(to - i)] = load(source, uint64(at + 3 * i))
    else:
        for i in range(n):
            line[uint64(to + step * i)] = load(source, uint64(at + stride * i))


def crop_into(out: Tensor, images: Tensor, boxes: Tensor, mean: Tensor, std: Tensor) -> None:
    shape = np.array([*images.shape[1:], *out.shape[2:], is_packed(images), is_packed(out)])
    along_row = np.tile if is_packed(out) else np.repeat
    rows = (along_row(values.numpy(), out.shape[3]) for values in (mean, std))
    args = images, shape, boxes.numpy(), *rows, out
    launch(_crop, task_count(out.numel() >> 13), out.numel(), *args)
