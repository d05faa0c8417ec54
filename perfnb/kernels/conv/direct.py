"""Convolution as a direct sum, on channels-last images, for any filter size and stride.

In channels-last a filter's row (kx, c) meets one contiguous run of the input, so each pass is a
matrix product with no unfolding. A task copies a band of the input's rows, with their padding.

`shape` is (images, channels, height, width) of the input, the last three of the output, and pairs
for the filter's size, the stride and the padding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.kernels.jit import helper, jit
from perfnb.kernels.layouts import new
from perfnb.kernels.matmul.blocks import clear, copy, product
from perfnb.kernels.simd import LANES, is_given, load_first, null, store
from perfnb.kernels.tasks import Pointer, launch, task_count

_BAND_PIXELS = 288
"""This many pixels' gradients for one strip of outputs fit the L1 cache."""
_WIDE = 32
"""From this many channels on, torch's forward pass is as fast."""
_MOST_PARTS = 16
_MOST_PARTIAL_BYTES = 16 << 20


@helper()
def _copy_band(x: Pointer, shape: Any, image: int, top: int, rows: int, band: Pointer) -> None:
    """Copy what `rows` rows of the output read, from its row `top` on."""
    _, c, h, w, _, _, _, kh, _, sh, _, ph, pw = shape
    for row in range((rows - 1) * sh + kh):
        y, to = top * sh - ph + row, band + row * (w + 2 * pw) * c
        if 0 <= y < h:
            clear(to, pw * c)
            copy(x + (image * h + y) * w * c, 0, 1, to + pw * c, 0, 1, 1, w * c, False)
            clear(to + (pw + w) * c, pw * c)
        else:
            clear(to, (w + 2 * pw) * c)


@jit()
def _convolve(
    task: int,
    tasks: int,
    band: Pointer,
    x: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Pointer,
    shape: Any,
    height: int,
) -> None:
    """`weights` is by strip of 16 outputs, ky, (kx, c) and output."""
    n, c, _, w, k, oh, ow, kh, kw, sh, sw, _, pw = shape
    bands, line, run = -(-oh // height), (w + 2 * pw) * c, kw * c
    for piece in range(task * n * bands // tasks, (task + 1) * n * bands // tasks):
        image, top = piece // bands, piece % bands * height
        rows = min(height, oh - top)
        _copy_band(x, shape, image, top, rows, band)
        for j in range(0, k, LANES):
            b, start = weights + j * kh * run, bias + j if is_given(bias) else null()
            for row in range(rows):
                a, to = band + row * sh * line, out + ((image * oh + top + row) * ow * k + j)
                product(a, sw * c, 1, b, LANES, to, k, start, 0, ow, k - j, run, kh, line)


@jit()
def _weight_gradient(
    task: int,
    tasks: int,
    strip: Pointer,
    x: Pointer,
    grad: Pointer,
    sums: Pointer,
    shape: Any,
    height: int,
) -> None:
    """`sums` is by task, strip of 16 outputs, ky, (kx, c) and output."""
    n, c, _, w, k, oh, ow, kh, kw, sh, sw, _, pw = shape
    bands, line, run = -(-oh // height), (w + 2 * pw) * c, kw * c
    band, size = strip + height * ow * LANES, -(-k // LANES) * LANES * kh * run
    clear(sums + task * size, size)
    for piece in range(task * n * bands // tasks, (task + 1) * n * bands // tasks):
        image, top = piece // bands, piece % bands * height
        rows = min(height, oh - top)
        _copy_band(x, shape, image, top, rows, band)
        for j in range(0, k, LANES):
            source = grad + ((image * oh + top) * ow * k + j)
            for pixel in range(rows * ow):
                store(strip + pixel * LANES, load_first(source + pixel * k, k - j))
            for ky in range(kh):
                a, to = band + ky * line, sums + (task * size + (j * kh + ky * LANES) * run)
                step, lap = sw * c, sh * line
                product(a, 1, step, strip, LANES, to, LANES, to, LANES, run, LANES, ow, rows, lap)


def _plan(x: Tensor, out: Tensor, weight: Tensor, geometry: Any) -> tuple[Any, int, int]:
    """Return `shape`, a band's height in the output, and the scratch that it needs."""
    (_, c, _, w), (_, _, oh, ow), kh = x.shape, out.shape, weight.shape[2]
    height = min(oh, max(1, _BAND_PIXELS // ow))
    band = ((height - 1) * geometry.stride[0] + kh) * (w + 2 * geometry.padding[1]) * c
    shape = (*x.shape, *out.shape[1:], *weight.shape[2:], *geometry.stride, *geometry.padding)
    return shape, height, band + height * ow * LANES


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    if x.shape[1] >= _WIDE:
        return torch.conv2d(x, weight, bias, *geometry)
    out = new(x, geometry.output_shape(x.shape, weight.shape), packed=True)
    shape, height, scratch = _plan(x, out, weight, geometry)
    padded = torch.constant_pad_nd(weight, [0] * 7 + [-len(weight) % LANES])
    weights = padded.unflatten(0, (-1, LANES)).permute(0, 3, 4, 2, 1).contiguous()
    args = x, weights, bias, out, shape, height
    launch(_convolve, task_count(out.numel() >> 13), out.numel(), *args, scratch=scratch)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, needed: Any
) -> tuple[Tensor | None, Tensor | None]:
    dx = geometry.backward_in_torch(grad, x, weight, (needed[0], False, False))[0]
    if not needed[1]:
        return dx, None
    (k, c, kh, kw), (shape, height, scratch) = weight.shape, _plan(x, grad, weight, geometry)
    most = max(2, min(_MOST_PARTS, grad.numel() >> 13, _MOST_PARTIAL_BYTES // weight.nbytes))
    tasks = 1 << (most.bit_length() - 1)
    sums = x.new_empty(tasks, -(-k // LANES), kh, kw, c, LANES)
    launch(_weight_gradient, tasks, grad.numel(), x, grad, sums, shape, height, scratch=scratch)
    return dx, sums.sum(0).permute(0, 4, 3, 1, 2).flatten(0, 1)[:k]
