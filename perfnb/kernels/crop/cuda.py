"""CUDA kernel of crop-flip-normalise: a thread per output element, in memory order."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import ZERO, cuda, split
from perfnb.kernels.layouts import is_packed


@cache
def _kernel(source: torch.dtype, target: torch.dtype) -> Any:
    load, store = gpu.accessors(source)[0], gpu.accessors(target)[1]

    @gpu.kernel
    def crop(images: Any, shape: Any, boxes: Any, mean: Any, std: Any, out: Any) -> None:
        c, h, w, height, width, packed_in, packed_out = shape
        for at in range(cuda.grid(1), out.size, cuda.gridsize(1)):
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

    return crop


def crop_into(out: Tensor, images: Tensor, boxes: Tensor, mean: Tensor, std: Tensor) -> None:
    shape = (*images.shape[1:], *out.shape[2:], int(is_packed(images)), int(is_packed(out)))
    kernel = _kernel(images.dtype, out.dtype)
    gpu.launch_over(kernel, out.numel(), images, shape, boxes, mean, std, out)
