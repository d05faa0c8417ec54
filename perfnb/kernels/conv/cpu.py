"""dW[ky, kx, c, k] = the sum over pixels of x[pixel + (ky, kx), c] * grad[pixel, k].

With AVX2, oneDNN takes twice as long for this as for the forward pass, which does the same
arithmetic. In channels-last (kx, c) is one contiguous run of the input, so it is a matrix product
with no unfolding. It is computed in tiles of 6 × 16, which fill the sixteen vector registers;
LLVM's vectoriser cannot find such a tile, so its vectors are spelt out.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from perfnb.kernels.conv.op import LANES
from perfnb.kernels.jit import Array, jit, launch

_ROWS = 6
_BAND_PIXELS = 288
"""This many pixels' gradients for one tile fit in the L1 cache."""
_MAX_TASKS = 16
_MAX_PARTIAL_BYTES = 16 << 20


@intrinsic
def _add_tile(_: Any, x: Any, grad: Any, sums: Any, where: Any) -> Any:
    """sums[to + 16 i + k] += x[at + row * down + column * across + i] * grad[16 pixel + k]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, grad, sums = (
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(signature.args[:3], args[:3], strict=True)
        )
        at, rows, down, columns, across, to = cgutils.unpack_tuple(builder, args[3])
        vector, flags = ir.VectorType(ir.FloatType(), LANES), ("contract",)
        first = ir.IntType(32)(0)

        def vector_at(array: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(array, [index]), vector.as_pointer())

        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, rows) as row, cgutils.for_range(builder, columns) as column:
            pixel = builder.add(builder.mul(row.index, columns), column.index)
            g = builder.load(vector_at(grad, builder.mul(pixel, at.type(LANES))), align=4)
            offset = builder.add(builder.mul(row.index, down), builder.mul(column.index, across))
            source = builder.gep(x, [builder.add(at, offset)])
            for i, total in enumerate(totals):
                value = builder.load(builder.gep(source, [at.type(i)]))
                single = builder.insert_element(vector(None), value, first)
                spread = builder.shuffle_vector(
                    single, single, ir.VectorType(first.type, LANES)(None)
                )
                product = builder.fmul(spread, g, flags=flags)
                builder.store(builder.fadd(builder.load(total), product, flags=flags), total)
        for i, total in enumerate(totals):
            target = vector_at(sums, builder.add(to, at.type(i * LANES)))
            builder.store(
                builder.fadd(builder.load(target, align=4), builder.load(total)), target, 4
            )
        return context.get_dummy_value()

    return types.none(x, grad, sums, types.UniTuple(types.int64, 6)), generate


@jit()
def _weight_gradient(
    task: int, tasks: int, x: Array, grad: Array, shape: Any, sums: Array, bias_sums: Array
) -> None:
    """`sums` is flat: task, group of 16 outputs, ky, (kx, c) rounded up to whole tiles, output."""
    n, c, h, w, k, oh, ow, kh, kw, sh, sw, ph, pw = shape
    band = min(oh, max(1, _BAND_PIXELS // ow))
    bands, line, run = (
        (oh + band - 1) // band,
        (w + 2 * pw) * c,
        (kw * c + _ROWS - 1) // _ROWS * _ROWS,
    )
    padded = np.zeros(((band - 1) * sh + kh) * line + _ROWS, np.float32)
    packed, lane_sums = np.empty(band * ow * LANES, np.float32), np.empty(LANES, np.float32)
    for piece in range(task * n * bands // tasks, (task + 1) * n * bands // tasks):
        image, top = piece // bands, piece % bands * band
        rows = min(band, oh - top)
        for row in range((rows - 1) * sh + kh):
            y, to = top * sh - ph + row, uint64(row * line + pw * c)
            if 0 <= y < h:
                at = uint64((image * h + y) * w * c)
                for i in range(uint64(w * c)):
                    padded[to + i] = x[at + i]
            else:
                for i in range(uint64(w * c)):
                    padded[to + i] = 0
        for group in range(k // LANES):
            _pack(
                grad, (image * oh + top) * ow * k + group * LANES, k, rows * ow, packed, lane_sums
            )
            for lane in range(LANES):
                bias_sums[task, group * LANES + lane] += lane_sums[lane]
            for ky in range(kh):
                origin = ((task * (k // LANES) + group) * kh + ky) * run
                for j in range(0, run, _ROWS):
                    where = ky * line + j, rows, sh * line, ow, sw * c, (origin + j) * LANES
                    _add_tile(padded, packed, sums, where)


@jit()
def _pack(grad: Array, at: int, stride: int, pixels: int, packed: Array, totals: Array) -> None:
    for lane in range(LANES):
        totals[lane] = 0
    for pixel in range(pixels):
        for lane in range(LANES):
            value = grad[uint64(at + pixel * stride) + uint64(lane)]
            packed[uint64(pixel * LANES) + uint64(lane)] = value
            totals[lane] += value


@jit(parallel=True)
def _weight_gradient_threaded(
    tasks: int, x: Array, grad: Array, shape: Any, sums: Array, bias_sums: Array
) -> None:
    for task in prange(tasks):
        _weight_gradient(np.int64(task), tasks, x, grad, shape, sums, bias_sums)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weight and the bias. `grad` and `x` are channels-last."""
    k, c, kh, kw = weight.shape
    run = -(-kw * c // _ROWS) * _ROWS
    most = max(2, min(_MAX_TASKS, len(x), _MAX_PARTIAL_BYTES // weight.nbytes))
    tasks = 1 << (most.bit_length() - 1)
    sums, bias_sums = x.new_zeros(tasks, k // LANES, kh, run, LANES), np.zeros((tasks, k))
    shape = (*x.shape, *grad.shape[1:], kh, kw, *stride, *padding)
    launch(
        _weight_gradient,
        _weight_gradient_threaded,
        tasks,
        grad.numel(),
        x,
        grad,
        shape,
        sums,
        bias_sums,
    )
    total = sums.sum(0)[:, :, : kw * c].unflatten(2, (kw, c))
    with np.errstate(all="ignore"):
        return total.permute(0, 4, 3, 1, 2).reshape(weight.shape), torch.from_numpy(
            bias_sums.sum(0)
        ).float()
