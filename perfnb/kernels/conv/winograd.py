"""3×3 convolution with stride 1 by Winograd's method, on channels-last images.

Between the `transforms` it is one matrix product for each of a tile's (m + 2)² points. A task takes
a block of tiles and some strips of 16 channels. Small weights are transformed once, and each task
transforms its own tiles. With large weights it is the other way round, a chunk of tiles at a time.
So whichever operand is larger never leaves the cache in its transformed size.

`shape` is (height, width, channels, tiles down, tiles across, m, top padding, left padding) of
one side's images. Transformed tiles are stored by group of channels, point, tile and channel.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from perfnb.kernels.conv import transforms
from perfnb.kernels.jit import helper, jit
from perfnb.kernels.layouts import new
from perfnb.kernels.matmul.blocks import clear, copy, product
from perfnb.kernels.simd import (
    LANES,
    is_given,
    load,
    load_first,
    null,
    prefetch,
    splat,
    store,
    store_first,
)
from perfnb.kernels.tasks import Pointer, launch, task_count

_GROUP, _GRADIENT_GROUP = 128, 64
_WEIGHT_PLANE = (_GROUP + 1) * LANES
_PATCH = 9 * _GROUP * LANES
"""Room for one tile at an image's edge, or for a group's weights."""
_SMALL_WEIGHTS = 128 * 256
_BLOCK, _GRADIENT_BLOCK, _CHUNK = 24, 64, 264
_MOST_PARTS = 32


def _layout(shape: Any, tiles: int, group: int) -> tuple[int, int, int, int]:
    """Return the channels in a group, the strides of tiles and of points, and the whole size.

    The strides are padded, since powers of two would share a few sets of the cache.
    """
    channels, points = shape[2], (shape[5] + 2) ** 2
    pitch = min(group, -(-channels // LANES) * LANES) + 8
    plane = -(-tiles * pitch // 32) * 32 + LANES
    return group, pitch, plane, -(-channels // group) * points * plane


@helper(inline=True)
def _corner(shape: Any, tile: int) -> tuple[int, int, int]:
    """A tile's first row and column, and that pixel's offset, which may be in the padding."""
    h, w, channels, down, across, m, top, left = shape
    line, column = divmod(tile, across)
    image, row = divmod(line, down)
    y, x = row * m - top, column * m - left
    return y, x, ((image * h + y) * w + x) * channels


@helper()
def _transform_tiles(
    images: Pointer, shape: Any, is_gradient: bool, span: Any, out: Pointer, layout: Any, patch: Any
) -> None:
    """`span` is the first tile, the number of tiles, the first channel and the end of channels."""
    (h, w, channels, _, _, m, _, _), (group, pitch, plane, _) = shape, layout
    (first, count, low, high), side = span, m + 2
    size = m if is_gradient else side
    for t in range(count):
        y, x, origin = _corner(shape, first + t)
        is_inside = y >= 0 and x >= 0 and y + size <= h and x + size <= w
        for c in range(low, high, LANES):
            source, down, across = images + (origin + c), w * channels, channels
            for i in range(size):
                for j in range(size - m, size):
                    prefetch(source + (i * down + (j + m) * across))
            if not is_inside or c + LANES > channels:
                for i in range(size):
                    for j in range(size):
                        value = splat(0)
                        if 0 <= y + i < h and 0 <= x + j < w:
                            value = load_first(source + (i * down + j * across), channels - c)
                        store(patch + (i * size + j) * LANES, value)
                source, down, across = patch, size * LANES, LANES
            within = (c - low) & (group - 1)
            to = out + ((c - low) // group * side * side * plane + t * pitch + within)
            if is_gradient:
                transforms.from_output_gradient(m, source, down, across, to, side * plane, plane)
            else:
                transforms.from_input(m, source, down, across, to, side * plane, plane)


@helper()
def _transform_weights(
    weights: Pointer, strides: Any, m: int, span: Any, out: Pointer, patch: Pointer
) -> None:
    """`span` is the first input, the number of inputs, the first output and the outputs left."""
    (by_input, by_output, by_tap, flipped), (first, depth, low, left) = strides, span
    source, lanes = weights + (first * by_input + low * by_output), min(left, LANES)
    if lanes < LANES:
        clear(patch, 9 * depth * LANES)
    run = depth if by_input == 9 * by_tap else 1
    for c in range(0, depth, run):
        to = patch + 9 * c * LANES
        for line in range(0, 9 * LANES, LANES):
            prefetch(source + ((c + 8) * by_input + line))
        copy(source + c * by_input, by_tap, by_output, to, LANES, 1, 9 * run, lanes, False)
    step = -LANES if flipped else LANES
    for c in range(depth):
        taps, down = patch + (9 * c + 8 * flipped) * LANES, (m + 2) * _WEIGHT_PLANE
        transforms.from_weights(m, taps, 3 * step, step, out + c * LANES, down, _WEIGHT_PLANE)


@helper()
def _write_tiles(sums: Pointer, plane: int, bias: Any, span: Any, out: Pointer, shape: Any) -> None:
    """`span` is the first tile, the number of tiles and the strip's first channel."""
    (h, w, channels, _, _, m, _, _), (first, count, k) = shape, span
    patch, down = sums + (m + 2) ** 2 * plane, (m + 2) * plane
    for t in range(count):
        y, x, origin = _corner(shape, first + t)
        source, to = sums + t * LANES, out + (origin + k)
        for i in range(m):
            for j in range(m, 2 * m):
                prefetch(to + (i * w + j) * channels)
        is_inside = y + m <= h and x + m <= w and k + LANES <= channels
        target, row, column = (to, w * channels, channels) if is_inside else (patch, 64, LANES)
        transforms.to_output(m, source, down, plane, target, row, column, bias)
        if not is_inside:
            for i in range(min(m, h - y)):
                for j in range(min(m, w - x)):
                    value = load(patch + (4 * i + j) * LANES)
                    store_first(to + (i * w + j) * channels, value, channels - k)


@jit()
def _shared_tiles(
    task: int, tasks: int, patch: Pointer, images: Pointer, out: Pointer, shape: Any, job: Any
) -> None:
    (is_gradient, first, count), layout = job[:3], job[3:]
    low, high = task * count // tasks, (task + 1) * count // tasks
    span = first + low, high - low, 0, shape[2]
    _transform_tiles(images, shape, is_gradient != 0, span, out + low * layout[1], layout, patch)


@jit()
def _shared_weights(
    task: int, tasks: int, patch: Pointer, weights: Pointer, out: Pointer, strides: Any, job: Any
) -> None:
    inputs, outputs, m = job
    strip, group = divmod(task, -(-inputs // _GROUP))
    c, k = group * _GROUP, strip * LANES
    span, to = (c, min(_GROUP, inputs - c), k, outputs - k), task * (m + 2) ** 2 * _WEIGHT_PLANE
    _transform_weights(weights, strides, m, span, out + to, patch)


@jit()
def _convolve(
    task: int,
    tasks: int,
    patch: Pointer,
    x: Pointer,
    tiles: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Pointer,
    shape: Any,
    out_shape: Any,
    strides: Any,
    layout: Any,
    job: Any,
) -> None:
    """If `tiles` is given, a task takes one strip. If not, `weights` is already transformed."""
    (first, count, block), (_, pitch, plane, _) = job, layout
    inputs, outputs, m, is_shared = shape[2], out_shape[2], shape[5], is_given(tiles)
    points, groups, sum_plane = (m + 2) ** 2, -(-inputs // _GROUP), (block | 1) * LANES
    sums = patch + _PATCH
    own = sums + (points * sum_plane + 16 * LANES)
    low, high = task * LANES, (task + 1) * LANES
    if not is_shared:
        first, count, low, high = task * block, min(block, count - task * block), 0, outputs
        tiles = own
        _transform_tiles(x, shape, False, (first, count, 0, inputs), tiles, layout, patch)
    for k in range(low, high, LANES):
        for group in range(groups):
            c, start = group * _GROUP, null()
            depth = min(_GROUP, inputs - c)
            right = weights + (k // LANES * groups + group) * points * _WEIGHT_PLANE
            if is_shared:
                right = own
                _transform_weights(weights, strides, m, (c, depth, k, outputs - k), right, patch)
            for point in range(points):
                a, b = tiles + (group * points + point) * plane, right + point * _WEIGHT_PLANE
                to = sums + point * sum_plane
                start = to if group else start
                product(a, pitch, 1, b, LANES, to, LANES, start, LANES, count, LANES, depth, 1, 0)
        offset = load_first(bias + k, outputs - k) if is_given(bias) else splat(0)
        _write_tiles(sums, sum_plane, offset, (first, count, k), out, out_shape)


@jit()
def _weight_gradient(
    task: int,
    tasks: int,
    patch: Pointer,
    x: Pointer,
    grad: Pointer,
    tiles: Pointer,
    out: Pointer,
    shape: Any,
    out_shape: Any,
    strides: Any,
    layout: Any,
    job: Any,
) -> None:
    """If the gradient's `tiles` are given, a task takes a strip of inputs. If not, it takes a range
    of tiles, and has a result of its own."""
    (begin, count, block), (group, pitch, plane, _), (by_output, by_input, by_tap) = (
        job,
        layout,
        strides,
    )
    inputs, outputs, m, is_shared = shape[2], out_shape[2], shape[5], is_given(tiles)
    points, sum_plane, strip_plane = (m + 2) ** 2, (group + 1) * LANES, (block | 1) * LANES
    sums = patch + _PATCH
    strip = sums + points * sum_plane
    end, low, high, fresh = begin + count, task * LANES, (task + 1) * LANES, 0
    if not is_shared:
        begin, end, low, high = task * count // tasks, (task + 1) * count // tasks, 0, inputs
        tiles, out, fresh = strip + points * strip_plane, out + task * 9 * inputs * outputs, begin
    for first in range(begin, end, block):
        depth = min(block, end - first)
        if not is_shared:
            _transform_tiles(
                grad, out_shape, True, (first, depth, 0, outputs), tiles, layout, patch
            )
        for c in range(low, high, LANES):
            span, lanes = (first, depth, c, c + LANES), min(LANES, inputs - c)
            _transform_tiles(x, shape, False, span, strip, (LANES, LANES, strip_plane, 0), patch)
            for k in range(0, outputs, group):
                rows = min(group, outputs - k)
                for point in range(points):
                    a, b = (
                        tiles + (k // group * points + point) * plane,
                        strip + point * strip_plane,
                    )
                    to = sums + point * sum_plane
                    product(a, 1, pitch, b, LANES, to, LANES, null(), 0, rows, LANES, depth, 1, 0)
                for i in range(rows):
                    source, to = sums + i * LANES, out + ((k + i) * by_output + c * by_input)
                    for line in range(0, 9 * LANES, LANES):
                        prefetch(to + (4 * by_output + line))
                    down = (m + 2) * sum_plane
                    transforms.to_weight_gradient(m, source, down, sum_plane, patch, 48, LANES)
                    copy(patch, LANES, 1, to, by_tap, by_input, 9, lanes, first != fresh)


def tile_size(images: int, height: int, width: int) -> int:
    """Choose by the multiplications. Transforming the weights costs as much as about ten tiles."""

    def cost(m: int) -> int:
        return (m + 2) ** 2 * (images * -(-height // m) * -(-width // m) + 10)

    return min((2, 4), key=cost)


def _shapes(x: Tensor, out: Tensor, padding: Any) -> tuple[Any, Any, int]:
    """Return the `shape` of both sides, and the number of tiles."""
    (n, c, h, w), (_, k, oh, ow) = x.shape, out.shape
    m = tile_size(n, oh, ow)
    grid = -(-oh // m), -(-ow // m), m
    return (h, w, c, *grid, *padding), (oh, ow, k, *grid, 0, 0), n * grid[0] * grid[1]


def _chunks(images: Tensor, shape: Any, tiles: int, is_gradient: bool) -> Iterator[Any]:
    """Transform a chunk at a time. Yields it, its layout, and the kernel's `job`."""
    chunk = -(-tiles // (6 * -(-tiles // _CHUNK))) * 6
    layout = _layout(shape, chunk, _GRADIENT_GROUP if is_gradient else _GROUP)
    out = images.new_empty(layout[3])
    for first in range(0, tiles, chunk):
        count = min(chunk, tiles - first)
        args = images, out, shape, (is_gradient, first, count, *layout)
        launch(_shared_tiles, task_count(count // 4), layout[3], *args, scratch=_PATCH)
        yield out, layout, (first, count, chunk)


def _with_even_taps(weight: Tensor) -> Tensor:
    return weight if weight.stride(2) == 3 * weight.stride(3) else weight.contiguous()


def _run(x: Tensor, weight: Tensor, flipped: bool, bias: Any, padding: Any, out: Tensor) -> Tensor:
    shape, out_shape, tiles = _shapes(x, out, padding)
    inputs, outputs, m = shape[2], out_shape[2], shape[5]
    weight, strips, points = _with_even_taps(weight), -(-outputs // LANES), (m + 2) ** 2
    by_output, by_input, _, by_tap = (weight.transpose(0, 1) if flipped else weight).stride()
    strides, work = (by_input, by_output, by_tap, flipped), tiles * inputs * outputs

    def run(tasks: int, given: Any, weights: Tensor, layout: Any, job: Any, own: int) -> None:
        args = x, given, weights, bias, out, shape, out_shape, strides, layout, job
        scratch = _PATCH + (points * (job[2] | 1) + 16) * LANES + own
        launch(_convolve, tasks, work, *args, scratch=scratch)

    if inputs * outputs > _SMALL_WEIGHTS:
        for shared, layout, job in _chunks(x, shape, tiles, False):
            run(strips, shared, weight, layout, job, points * _WEIGHT_PLANE)
        return out
    pieces = strips * -(-inputs // _GROUP)
    shared, layout = x.new_empty(pieces * points * _WEIGHT_PLANE), _layout(shape, _BLOCK, _GROUP)
    args = weight, shared, strides, (inputs, outputs, m)
    launch(_shared_weights, pieces, weight.numel(), *args, scratch=_PATCH)
    run(-(-tiles // _BLOCK), None, shared, layout, (0, tiles, _BLOCK), layout[3])
    return out


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    out = new(x, geometry.output_shape(x.shape, weight.shape), packed=True)
    return _run(x, weight, False, bias, geometry.padding, out)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, needed: Any
) -> tuple[Tensor | None, Tensor | None]:
    dx = d_weight = None
    if needed[1]:
        d_weight = _gradient_of_weight(grad, x, weight, geometry.padding)
    if needed[0]:
        padding = tuple(2 - side for side in geometry.padding)
        dx = _run(grad, weight, True, None, padding, new(x, packed=True))
    return dx, d_weight


def _gradient_of_weight(grad: Tensor, x: Tensor, weight: Tensor, padding: Any) -> Tensor:
    shape, out_shape, tiles = _shapes(x, grad, padding)
    inputs, outputs, points = shape[2], out_shape[2], (shape[5] + 2) ** 2

    def run(tasks: int, given: Any, out: Tensor, layout: Any, job: Any, own: int) -> None:
        strides = out.stride(-4), out.stride(-3), out.stride(-1)
        args = x, grad, given, out, shape, out_shape, strides, layout, job
        scratch = _PATCH + points * (_GRADIENT_GROUP + 1 + (job[2] | 1)) * LANES + own
        launch(_weight_gradient, tasks, tiles * inputs * outputs, *args, scratch=scratch)

    found = torch.empty_like(_with_even_taps(weight))
    if inputs * outputs > _SMALL_WEIGHTS:
        for shared, layout, job in _chunks(grad, out_shape, tiles, True):
            run(-(-inputs // LANES), shared, found, layout, job, 0)
        return found
    most = min(_MOST_PARTS, max(2, tiles // (2 * _GRADIENT_BLOCK)), tiles)
    tasks, layout = (
        1 << (most.bit_length() - 1),
        _layout(out_shape, _GRADIENT_BLOCK, _GRADIENT_GROUP),
    )
    parts = x.new_empty(tasks, outputs, 3, 3, inputs)
    run(tasks, None, parts.permute(0, 1, 4, 2, 3), layout, (0, tiles, _GRADIENT_BLOCK), layout[3])
    return found.copy_(parts.sum(0).permute(0, 3, 1, 2))
