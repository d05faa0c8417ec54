"""Vectors of 16 floats, and pointer arithmetic, for kernels that LLVM cannot vectorise by itself.

A vector is one cache line. LLVM maps it to whatever registers the processor has. Vectors take
`+ - *` with each other and with numbers, and a pointer takes `+` with a number of elements.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
CONTRACT = ("contract",)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("perfnb.Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR, POINTER = _VectorType(), types.CPointer(types.float32)
Vector = Any


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels, with these Numba types."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            value = emit(builder, *args)
            return context.get_dummy_value() if result is types.none else value

        def function(*_: Any) -> Any:
            raise TypeError("Only a compiled kernel can call this.")

        members = {"key": function, "cases": [signature(result, *parameters)]}
        infer_global(function, types.Function(type(emit.__name__, (ConcreteTemplate,), members)))
        lower_builtin(function, *parameters)(generate)
        return function

    return define


def broadcast(builder: Any, value: Any) -> Any:
    kind = ir.VectorType(value.type, LANES)
    single = builder.insert_element(kind(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, _INTEGERS(None))


def constant(value: float) -> Any:
    return FLOATS([ir.FloatType()(float(value))] * LANES)


def read(builder: Any, at: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(at, kind.as_pointer()), align=1)


def write(builder: Any, at: Any, value: Any) -> Any:
    return builder.store(value, builder.bitcast(at, value.type.as_pointer()), align=1)


def call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [a.type for a in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


def _first(builder: Any, count: Any) -> Any:
    """Which lanes are among the first `count`."""
    limit = broadcast(builder, builder.trunc(count, ir.IntType(32)))
    return builder.icmp_signed("<", _INTEGERS(list(range(LANES))), limit)


def read_first(builder: Any, at: Any, count: Any) -> Any:
    """Masked loads and stores are slow on some processors, so whole vectors avoid them."""
    found = cgutils.alloca_once(builder, FLOATS)
    is_whole = builder.icmp_signed(">=", count, count.type(LANES))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(read(builder, at), found)
        with part:
            given = builder.bitcast(at, FLOATS.as_pointer()), ir.IntType(32)(4)
            masked = *given, _first(builder, count), FLOATS(None)
            builder.store(call(builder, "llvm.masked.load.v16f32.p0", FLOATS, *masked), found)
    return builder.load(found)


def write_first(builder: Any, at: Any, value: Any, count: Any) -> None:
    is_whole = builder.icmp_signed(">=", count, count.type(LANES))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            write(builder, at, value)
        with part:
            given = value, builder.bitcast(at, FLOATS.as_pointer()), ir.IntType(32)(4)
            masked = *given, _first(builder, count)
            call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *masked)


def fetch(builder: Any, at: Any) -> None:
    number, address = ir.IntType(32), builder.bitcast(at, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, number(0), number(2), number(1))


splat = instruction(VECTOR, types.float32)(broadcast)
load = instruction(VECTOR, POINTER)(read)
store = instruction(types.none, POINTER, VECTOR)(write)
load_first = instruction(VECTOR, POINTER, types.int64)(read_first)
"""The other lanes are zero, and their memory is not touched."""
store_first = instruction(types.none, POINTER, VECTOR, types.int64)(write_first)
prefetch = instruction(types.none, POINTER)(fetch)


@instruction(POINTER)
def null(builder: Any) -> Any:
    return ir.FloatType().as_pointer()(None)


@intrinsic
def is_given(_: Any, at: Any) -> Any:
    return types.boolean(at), lambda _, builder, __, args: cgutils.is_not_null(builder, args[0])


@instruction(VECTOR, types.CPointer(types.uint8), VECTOR, VECTOR)
def choose(builder: Any, flags: Any, if_set: Any, if_clear: Any) -> Any:
    """Pick each lane by one of 16 bytes."""
    kind = ir.VectorType(ir.IntType(8), LANES)
    is_set = builder.icmp_unsigned("!=", read(builder, flags, kind), kind(None))
    return builder.select(is_set, if_set, if_clear)


@instruction(VECTOR, VECTOR, types.int64, types.float32)
def padded(builder: Any, value: Any, count: Any, filler: Any) -> Any:
    """Keep the first `count` lanes, and fill the others."""
    return builder.select(_first(builder, count), value, broadcast(builder, filler))


@instruction(VECTOR, VECTOR, VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """It ignores a NaN in `b`."""
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@instruction(types.float32, VECTOR)
def largest(builder: Any, value: Any) -> Any:
    return call(builder, "llvm.vector.reduce.fmax.v16f32", FLOATS.element, value)


@instruction(types.float32, VECTOR)
def total(builder: Any, value: Any) -> Any:
    name, start = "llvm.vector.reduce.fadd.v16f32", FLOATS.element(0)
    return call(builder, name, FLOATS.element, start, value, fastmath=("reassoc",))


def _exp(builder: Any, x: Any) -> Any:
    """e**x for x ≤ 0, to two units in the last place. It is 0 below 1e-30, and keeps a NaN.

    Smaller results would lead to subnormal products, which are very slow on some processors.
    """
    is_vector = isinstance(x.type, ir.VectorType)
    integers = _INTEGERS if is_vector else _INTEGERS.element

    def number(value: float) -> Any:
        return constant(value) if is_vector else x.type(float(value))

    def fma(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=CONTRACT), c, flags=CONTRACT)

    # Adding 1.5 × 2**23 rounds to a whole number, and leaves it in the lowest bits.
    shifted = fma(x, number(1 / math.log(2)), number((3 << 22) + 127))
    whole = builder.fsub(shifted, number((3 << 22) + 127))
    rest = fma(whole, number(355 / 512 - math.log(2)), fma(whole, number(-355 / 512), x))
    series = number(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fma(series, rest, number(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, integers), integers(23))
    result = builder.fmul(series, builder.bitcast(exponent, x.type))
    return builder.select(builder.fcmp_ordered("<", x, number(-69)), number(0), result)


exp = instruction(VECTOR, VECTOR)(_exp)
scalar_exp = instruction(types.float32, types.float32)(_exp)
"""A loop that calls this can be vectorised, unlike one that calls `math.exp`."""


def _define_arithmetic(name: str, *operators: Any) -> None:
    def typer(a: Any, b: Any) -> Any:
        if VECTOR in (a, b):
            return signature(
                VECTOR, *(kind if kind == VECTOR else types.float32 for kind in (a, b))
            )
        return None

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        a, b = (value if value.type == FLOATS else broadcast(builder, value) for value in args)
        return getattr(builder, name)(a, b, flags=CONTRACT)

    for function in operators:
        type_callable(function)(lambda _: typer)
        for pair in ((VECTOR, VECTOR), (VECTOR, types.float32), (types.float32, VECTOR)):
            lower_builtin(function, *pair)(generate)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)


@type_callable(operator.add)
def _type_advance(_: Any) -> Any:
    def typer(at: Any, count: Any) -> Any:
        is_ours = isinstance(at, types.CPointer) and isinstance(count, types.Integer)
        return signature(at, at, types.int64) if is_ours else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.int64)
def _advance(context: Any, builder: Any, _: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])
