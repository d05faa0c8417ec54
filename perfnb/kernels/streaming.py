"""Stores for arrays that are too large for the cache.

An ordinary store fetches its cache line before it overwrites it, which doubles the traffic of an
output too large to stay in the cache. A non-temporal store does not, but LLVM's vectoriser never
emits one. So a kernel computes a short stretch into a buffer, and `flush` moves that out.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from perfnb.kernels.jit import Array, helper

LARGE_BYTES = 16 << 20
_LINE = 64


@intrinsic
def _stream_line(_: Any, target: Any, at: Any, source: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()

        def address(which: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, args[which])
            return builder.bitcast(builder.gep(array.data, [args[which + 1]]), line)

        written = builder.store(builder.load(address(2), align=1), address(0), align=_LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.none(target, types.uint64, source, types.uint64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Call after a task's last `flush`, or other threads may see its stores late."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


@helper(inline=True)
def is_large(array: Array) -> bool:
    return array.size * array.itemsize >= LARGE_BYTES


@helper()
def flush(buffer: Array, start: Any, count: Any, out: Array, at: Any) -> None:
    """out[at:at + count] = buffer[start:start + count]"""
    start = uint64(start)
    at, count, step = uint64(at), uint64(count), uint64(_LINE // out.itemsize)
    head = count
    if is_large(out):
        misaligned = (uint64(out.ctypes.data) // uint64(out.itemsize) + at) % step
        head = min(count, (step - misaligned) % step)
    for i in range(head):
        out[at + i] = buffer[start + i]
    done = head
    while done + step <= count:
        _stream_line(out, at + done, buffer, start + done)
        done += step
    for i in range(done, count):
        out[at + i] = buffer[start + i]
