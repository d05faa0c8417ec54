"""Products and copies of blocks that fit the cache. Strides count elements."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from perfnb.kernels import simd
from perfnb.kernels.jit import helper
from perfnb.kernels.simd import CONTRACT, FLOATS, LANES, POINTER, load_first, store, store_first
from perfnb.kernels.tasks import Pointer

ROWS = 12 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 6
"""A tile of this many vectors, and its operands, fill the registers."""
_WORD = ir.IntType(64)
_WHOLE = types.int64


def _emit_tile(builder: Any, rows: int, first: Any, args: Any) -> None:
    a, a_row, a_step, b, b_step, c, c_row, start, start_row, _, lanes, depth, laps, a_lap = args

    def row_of(at: Any, stride: Any, i: int) -> Any:
        return builder.gep(at, [builder.mul(builder.add(first, _WORD(i)), stride)])

    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows)]
    sources = [row_of(a, a_row, i) for i in range(rows)]
    for i in range(rows):
        simd.fetch(builder, row_of(c, c_row, i))
    with cgutils.for_range(builder, laps) as lap, cgutils.for_range(builder, depth) as step:
        position = builder.add(builder.mul(lap.index, depth), step.index)
        right = simd.read(builder, builder.gep(b, [builder.mul(position, b_step)]))
        offset = builder.add(builder.mul(lap.index, a_lap), builder.mul(step.index, a_step))
        for source, total in zip(sources, sums, strict=True):
            left = simd.broadcast(builder, builder.load(builder.gep(source, [offset])))
            term = builder.fmul(left, right, flags=CONTRACT)
            builder.store(builder.fadd(builder.load(total), term, flags=CONTRACT), total)
    with builder.if_then(cgutils.is_not_null(builder, start)):
        for i, total in enumerate(sums):
            before = simd.read_first(builder, row_of(start, start_row, i), lanes)
            builder.store(builder.fadd(builder.load(total), before), total)
    for i, total in enumerate(sums):
        simd.write_first(builder, row_of(c, c_row, i), builder.load(total), lanes)


def _emit_product(builder: Any, *args: Any) -> None:
    """One function for the whole module, which is too large to repeat at each call."""
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"perfnb_product_{ROWS}")
    builder.call(function, args)
    if not function.is_declaration:
        return
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    rows, done = function.args[9], cgutils.alloca_once_value(builder, _WORD(0))
    for size in dict.fromkeys((ROWS, 6, 4, 2, 1)):
        first = builder.load(done)
        count = builder.udiv(builder.sub(rows, first), _WORD(size))
        with cgutils.for_range(builder, count) as tile:
            top = builder.add(first, builder.mul(tile.index, _WORD(size)))
            _emit_tile(builder, size, top, function.args)
        builder.store(builder.add(first, builder.mul(count, _WORD(size))), done)
    builder.ret_void()


product = simd.instruction(
    types.none, POINTER, _WHOLE, _WHOLE, *[POINTER, _WHOLE] * 3, *[_WHOLE] * 5
)(_emit_product)
"""`product(a, a_row, a_step, b, b_step, c, c_row, start, start_row, rows, lanes, depth, laps,
a_lap)` sets `c = start + a @ b` for a strip of `rows` × `lanes`. `start` may be null, or `c`.

Each row of `b` must have 16 readable floats. The sum takes `laps` × `depth` steps, and each lap
begins `a_lap` further on in `a`.
"""


@simd.instruction(types.none, POINTER, _WHOLE, POINTER, _WHOLE, types.boolean)
def _transpose_8x8(
    builder: Any, source: Any, down: Any, target: Any, across: Any, add: Any
) -> None:
    eight = ir.VectorType(ir.FloatType(), 8)
    rows = [
        simd.read(builder, builder.gep(source, [builder.mul(down, _WORD(i))]), eight)
        for i in range(8)
    ]
    for gap, *orders in (
        (1, (0, 8, 2, 10, 4, 12, 6, 14), (1, 9, 3, 11, 5, 13, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    ):
        masks = [ir.VectorType(ir.IntType(32), 8)(list(order)) for order in orders]
        rows = [
            builder.shuffle_vector(rows[i & ~gap], rows[i | gap], masks[bool(i & gap)])
            for i in range(8)
        ]
    places = [builder.gep(target, [builder.mul(across, _WORD(i))]) for i in range(8)]
    with builder.if_else(add) as (adding, replacing):
        with adding:
            for at, row in zip(places, rows, strict=True):
                simd.write(builder, at, builder.fadd(simd.read(builder, at, eight), row))
        with replacing:
            for at, row in zip(places, rows, strict=True):
                simd.write(builder, at, row)


@helper()
def copy(
    source: Pointer,
    s_row: int,
    s_column: int,
    target: Pointer,
    t_row: int,
    t_column: int,
    rows: int,
    columns: int,
    add: bool,
) -> None:
    """Copy a matrix, or add it to `target`. It is quick if each side has a stride of 1."""
    if s_column != 1 and s_row == 1:
        s_row, s_column, t_row, t_column, rows, columns = (
            s_column,
            1,
            t_column,
            t_row,
            columns,
            rows,
        )
    if s_column == 1 and t_column == 1:
        for i in range(rows):
            for j in range(0, columns, LANES):
                value, at = load_first(source + (i * s_row + j), columns - j), i * t_row + j
                if add:
                    value += load_first(target + at, columns - j)
                store_first(target + at, value, columns - j)
        return
    tall, wide = (rows & -8, columns & -8) if s_column == 1 and t_row == 1 else (0, 0)
    for top in range(0, tall, LANES):
        for j in range(0, wide, 8):
            for i in range(top, min(top + LANES, tall), 8):
                to = target + (j * t_column + i)
                _transpose_8x8(source + (i * s_row + j), s_row, to, t_column, add)
    for i in range(rows):
        for j in range(wide if i < tall else 0, columns):
            at, single = i * t_row + j * t_column, source[i * s_row + j * s_column]
            target[at] = target[at] + single if add else single


@helper(inline=True)
def clear(target: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = 0


@helper()
def to_strips(
    source: Pointer, down: int, across: int, rows: int, columns: int, out: Pointer
) -> None:
    """Copy a matrix as `product` reads it best: 16 columns at a time, filled up with zeros."""
    if across == 1:
        for i in range(rows):
            for j in range(0, columns, LANES):
                value = load_first(source + (i * down + j), columns - j)
                store(out + (j * rows + i * LANES), value)
        return
    for j in range(0, columns, LANES):
        if j + LANES > columns:
            clear(out + j * rows, LANES * rows)
        lanes = min(LANES, columns - j)
        copy(source + j * across, down, across, out + j * rows, LANES, 1, rows, lanes, False)
