"""CUDA kernel of crop-flip-normalise: a thread per output element, in memory order."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import ZERO, cuda, load, split, store
from perfnb.kernels.layouts import is_packed


def crop(images: Any, shape: Any, boxes: Any, mean: Any, std: Any, count: int, out: Any) -> None:
    c, h, w, height, width, packed_in, packed_out = shape
    at = cuda.grid(1)
    while at < count:
        n, within = split(at, c * height * width)
        if packed_out:
            pixel, k = split(within, c)
        else:
            k, pixel = split(within, height * width)
        row, column = split(pixel, width)
        y = boxes[4 * n + 1] + row
        x = boxes[4 * n + 2] + (width - 1 - column if boxes[4 * n + 3] else column)
        value = ZERO
        if 0 <= y < h and 0 <= x < w:
            inside = (y * w + x) * c + k if packed_in else (k * h + y) * w + x
            value = load(images, boxes[4 * n] * c * h * w + inside)
        store(out, at, (value - mean[k]) / std[k])
        # Without the cap, the compiler unrolls the loop and counts its turns by a 64-bit division.
        at = min(at + cuda.gridsize(1), count)


def crop_into(out: Tensor, images: Tensor, boxes: Tensor, mean: Tensor, std: Tensor) -> None:
    shape = (*images.shape[1:], *out.shape[2:], int(is_packed(images)), int(is_packed(out)))
    gpu.launch_over(crop, out.numel(), images, shape, boxes, mean, std, out.numel(), out)
