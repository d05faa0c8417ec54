"""CPU kernel of resized crop, flip and normalise. It is serial, and releases the GIL.

    out[c, y, x] = (sum over j, i of v[y, j] * h[x, i] * pixels[j, i, c] - mean[c]) / std[c]

v and h are triangles as wide as the scale, so shrinking does not alias. That is Pillow's
`resize(size, BILINEAR, box)`, without its rounding to 8 bits.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic, overload

from perfnb.kernels.jit import Array, jit

_ROWS = 4
"""Output rows that go through the horizontal pass together, sharing its loads of weights."""


def _blend(
    lines: Array, at: Any, weights: Array, start: Any, taps: Any, out: Array, to: Any
) -> None:
    """For each row: out[to:to + 4] = sum over k of weights[start + k] * lines[at + 3k:][:4]."""
    out[:, to : to + 4] = sum(
        weights[start + k] * lines[:, at + 3 * k : at + 3 * k + 4] for k in range(taps)
    )


@intrinsic
def _blend_vectors(
    _: Any, lines: Any, at: Any, weights: Any, start: Any, taps: Any, out: Any, to: Any
) -> Any:
    """A pixel is one vector of four floats, which LLVM does not find by itself."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, factors, target = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2, 5)
        )
        pixel, index = ir.VectorType(ir.FloatType(), 4), ir.IntType(64)

        def address(array: Any, row: int, column: Any) -> Any:
            first = builder.mul(builder.extract_value(array.shape, 1), index(row))
            found = builder.gep(array.data, [builder.add(first, column)])
            return builder.bitcast(found, pixel.as_pointer())

        sums = [cgutils.alloca_once_value(builder, pixel(None)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, args[4]) as tap:
            weight = builder.load(builder.gep(factors.data, [builder.add(args[3], tap.index)]))
            lane = builder.insert_element(pixel(None), weight, ir.IntType(32)(0))
            spread = builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), 4)(None))
            column = builder.add(args[1], builder.mul(tap.index, index(3)))
            for row, total in enumerate(sums):
                value = builder.load(address(source, row, column), align=4)
                term = builder.fmul(value, spread, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), address(target, row, args[6]), align=4)
        return context.get_dummy_value()

    return types.none(
        lines, types.int64, weights, types.int64, types.int64, out, types.int64
    ), generate


@overload(_blend, strict=False, inline="always")
def _compiled_blend(
    lines: Any, at: Any, weights: Any, start: Any, taps: Any, out: Any, to: Any
) -> Any:
    def blend(lines: Any, at: Any, weights: Any, start: Any, taps: Any, out: Any, to: Any) -> None:
        _blend_vectors(lines, at, weights, start, taps, out, to)

    return blend


@jit(exact=True)
def _triangles(low: float, high: float, length: int, size: int) -> tuple[Array, Array, int]:
    """Return each output's first input index, all filter weights, and the weights per output."""
    scale = (high - low) / size
    reach = max(scale, 1.0)
    taps = min(length, math.ceil(2 * reach))
    firsts, weights = np.empty(size, np.int64), np.empty(size * taps, np.float32)
    for i in range(size):
        centre = low + (i + 0.5) * scale - 0.5
        first = firsts[i] = max(0, min(length - taps, math.floor(centre - reach) + 1))
        total = 0.0
        for k in range(taps):
            total += max(0.0, reach - abs(first + k - centre))
        for k in range(taps):
            weights[i * taps + k] = max(0.0, reach - abs(first + k - centre)) / total
    return firsts, weights, taps


@jit()
def _sum_rows(pixels: Array, at: int, stride: int, weights: Array, line: Array, n: int) -> None:
    """Sum weighted rows two at a time, which halves the passes over `line`."""
    taps, count = len(weights), uint64(n)
    a, b = uint64(at), uint64(at + stride * (1 - taps % 2))
    u, v = weights[0], np.float32(0) if taps % 2 else weights[1]
    for i in range(count):
        line[i] = u * np.float32(pixels[a + i]) + v * np.float32(pixels[b + i])
    for k in range(2 - taps % 2, taps, 2):
        a, b = uint64(at + k * stride), uint64(at + (k + 1) * stride)
        u, v = weights[k], weights[k + 1]
        for i in range(count):
            line[i] += u * np.float32(pixels[a + i]) + v * np.float32(pixels[b + i])


@jit()
def _resize(
    pixels: Array,
    left: float,
    top: float,
    right: float,
    bottom: float,
    flip: bool,
    scaling: Array,
    out: Array,
) -> None:
    height, width, size = pixels.shape[0], pixels.shape[1], out.shape[1]
    rows, row_weights, row_taps = _triangles(top, bottom, height, size)
    columns, weights, taps = _triangles(left, right, width, size)
    first, count = columns[0], 3 * (columns[-1] + taps - columns[0])
    flat = pixels.reshape(-1)
    # One more than is used, for the fourth lane of the last pixel.
    lines = np.zeros((_ROWS, count + 1), np.float32)
    blended = np.empty((_ROWS, 3 * size + 1), np.float32)
    for band in range(0, size, _ROWS):
        last = min(size, band + _ROWS)
        for y in range(band, last):
            mine = row_weights[y * row_taps : (y + 1) * row_taps]
            _sum_rows(flat, 3 * (rows[y] * width + first), 3 * width, mine, lines[y - band], count)
        for x in range(size):  # from the left, since each store spills into the next pixel
            i = uint64(size - 1 - x if flip else x)
            _blend(lines, 3 * (columns[i] - first), weights, i * uint64(taps), taps, blended, 3 * x)
        for y in range(band, last):
            _normalize(blended[y - band], scaling, out[0, y], out[1, y], out[2, y])


@jit(exact=True)
def _normalize(line: Array, scaling: Array, red: Array, green: Array, blue: Array) -> None:
    for x in range(red.size):
        red[x] = (line[uint64(3 * x)] - scaling[0]) * scaling[3]
        green[x] = (line[uint64(3 * x + 1)] - scaling[1]) * scaling[4]
        blue[x] = (line[uint64(3 * x + 2)] - scaling[2]) * scaling[5]


@cache
def compiled() -> Any:
    """`f(pixels, left, top, right, bottom, flip, scaling, out)`, compiled on this thread.

    `pixels` is contiguous H×W×3 uint8, and the box lies within it. `scaling` holds three means and
    three reciprocals of std. `out` is contiguous 3×S×S float32.
    """
    if not numba.config.DISABLE_JIT:
        pixels = types.Array(types.uint8, 3, "C", readonly=True)  # which serves writable ones too
        arrays = types.float32[::1], types.float32[:, :, ::1]
        _resize.compile((pixels, *[types.float64] * 4, types.boolean, *arrays))
        _resize.disable_compile()
    return _resize
