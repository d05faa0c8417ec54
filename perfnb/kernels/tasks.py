"""Runs the tasks of a CPU kernel on torch's threads.

One threaded loop serves every kernel, by calling its machine code. A loop for each kernel would
take longer to compile than the kernel does. Numba passes each argument as 64-bit words, which
`launch` writes itself; that is also quicker than turning tensors into NumPy arrays.
"""

from __future__ import annotations

import os
import struct
import threading
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from perfnb.kernels import backends, usage
from perfnb.kernels.jit import Array, helper, jit

Pointer = Any
"""As a kernel's annotation: the address of a tensor's first element, or null for None."""
Constant = int
"""As a kernel's annotation: the kernel is compiled anew for each value."""

_MAX_TASKS = 64
_MIN_THREADED_ELEMENTS = 1 << 15
_MAX_WORDS = 80
_CODE, _TASKS, _SCRATCH_BYTES, _NEXT_TASK, _FAILED, _ARGUMENTS = range(6)
_RETURNED_NONE = -2
_WORD = ir.IntType(64)
_TYPES = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.bool: types.uint8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_addresses: dict[tuple[Any, ...], int] = {}
usage.allow_threads()


def task_count(rows: int) -> int:
    """Split work by its size alone, so that sums do not depend on the number of threads."""
    return max(1, min(rows, _MAX_TASKS))


def launch(kernel: Any, tasks: int, elements: int, *args: Any, scratch: int = 0) -> None:
    """Run `kernel(task, tasks, *args)` for every task, on several threads if that pays.

    The kernel's annotations say how each argument is passed. An `Array` is a NumPy array, or a
    dense tensor, which arrives flat. A `float` must be read with `as_float`, and `Any` is a tuple
    of integers. With `scratch`, a pointer to that many floats of the thread's own comes first.

    Only the main thread of the first process goes parallel: Numba's pool kills a forked DataLoader
    worker, and one of its back ends aborts when two threads enter.
    """
    threads = torch.get_num_threads()
    workers = min(threads, tasks, numba.config.NUMBA_NUM_THREADS)
    if (
        elements < _MIN_THREADED_ELEMENTS
        or os.getpid() != usage.threaded_pid
        or threading.current_thread() is not threading.main_thread()
    ):
        workers = 1
    if scratch:
        scratch += -scratch % 16  # whole cache lines
        args = (torch.empty(workers * scratch, dtype=torch.float32, device="cpu"), *args)
    values, kinds = _flattened(kernel, args)
    address = _addresses.get((kernel, *kinds)) or _compile(kernel, kinds, len(values))
    words = np.empty(_ARGUMENTS + _MAX_WORDS, np.int64)
    header = address, tasks, 4 * scratch, 0, 0
    struct.pack_into(f"{_ARGUMENTS + len(values)}q", words.data, 0, *header, *values)
    if workers == 1:
        _loaded(_in_turn)(words)
    else:
        try:
            run = _loaded(_in_parallel)
            _use_threads(threads)
            run(words, workers)
        finally:
            # Numba shares torch's OpenMP pool, and resets its size when it starts.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
    if words[_FAILED]:
        raise MemoryError("A perfnb kernel could not allocate its working memory.")


@lru_cache(1)
def _use_threads(threads: int) -> None:
    """All of torch's, even for fewer tasks: OpenMP ends the threads that a team leaves over."""
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))


@cache
def _annotations(kernel: Any) -> tuple[str, ...]:
    return tuple(kernel.py_func.__annotations__.values())[2:-1]


def _flattened(kernel: Any, args: tuple[Any, ...]) -> tuple[list[int], list[Any]]:
    """Return the arguments' words, and for `_numba_type` what their annotations leave open."""
    words: list[int] = []
    kinds: list[Any] = []
    for annotation, a in zip(_annotations(kernel), args, strict=True):
        if annotation == "Pointer":
            words.append(0 if a is None else a.data_ptr() or _no_memory(a))
            kinds.append(torch.float32 if a is None else a.dtype)
        elif annotation in ("int", "bool", "Constant"):
            words.append(a)
            kinds.append(int(a) if annotation == "Constant" else None)
        elif annotation == "float":
            words += struct.unpack("q", struct.pack("d", a))
            kinds.append(None)
        elif annotation != "Array":
            words += a
            kinds.append(len(a))
        elif type(a) is np.ndarray:
            words += 0, 0, a.size, a.itemsize, a.ctypes.data, *a.shape, *a.strides
            kinds.append((a.dtype, a.ndim, "C" if a.flags.c_contiguous else "A"))
        else:
            size, dtype = a.numel(), a.dtype
            words += 0, 0, size, dtype.itemsize, a.data_ptr() or _no_memory(a), size, dtype.itemsize
            kinds.append(dtype)
    return words, kinds


def _no_memory(tensor: torch.Tensor) -> int:
    if tensor.numel():
        raise RuntimeError("A perfnb kernel was given a tensor with no memory; use kernels=False.")
    return 0


def _numba_type(annotation: str, kind: Any) -> Any:
    if kind is None:
        return types.int64
    if annotation == "Pointer":
        return types.CPointer(_TYPES[kind])
    if annotation == "Constant":
        return types.literal(kind)
    if annotation != "Array":
        return types.UniTuple(types.int64, kind)
    if isinstance(kind, torch.dtype):
        return types.Array(_TYPES[kind], 1, "C")
    return types.Array(numba.from_dtype(kind[0]), *kind[1:])


def _compile(kernel: Any, kinds: list[Any], words: int) -> int:
    signature = (types.int64, types.int64, *map(_numba_type, _annotations(kernel), kinds))
    with usage.setting_up(backends.LOADING):
        kernel.compile(signature)
        if signature not in kernel.overloads:  # two processes cached variants in the same file
            kernel._cache.flush()
            kernel.compile(signature)
    compiled = kernel.overloads[signature]
    passed = compiled.target_context.get_arg_packer(signature).argument_types
    is_words = all(kind == _WORD or kind.is_pointer for kind in passed)
    assert is_words and len(passed) == 2 + words <= _MAX_WORDS, "Numba passes arguments differently"
    address: int = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    _addresses[kernel, *kinds] = address
    return address


@cache
def _loaded(loop: Any) -> Any:
    """Compile before the call, so that a run can record the time under `setup`."""
    with usage.setting_up(backends.LOADING):
        loop.compile((types.int64[::1], types.int64)[: loop.py_func.__code__.co_argcount])
    return loop


def compile_threaded_loop() -> None:
    _loaded(_in_parallel)


@intrinsic
def as_float(_: Any, word: Any) -> Any:
    return types.float64(word), lambda _, builder, __, a: builder.bitcast(a[0], ir.DoubleType())


@intrinsic
def _take_task(_: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(words)(context, builder, args[0]).data
        counter = builder.gep(data, [_WORD(_NEXT_TASK)])
        return builder.atomic_rmw("add", counter, _WORD(1), "monotonic")

    return types.int64(words), generate


@intrinsic
def _call(_: Any, words: Any, task: Any, shift: Any) -> Any:
    """Call the kernel, and return its status. It ignores the words after its own arguments."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(words)(context, builder, args[0]).data
        loaded = [
            builder.load(builder.gep(data, [_WORD(at)])) for at in range(_ARGUMENTS + _MAX_WORDS)
        ]
        first, *rest = loaded[_ARGUMENTS:]
        result, error = (cgutils.alloca_once(builder, _WORD) for _ in range(2))
        given = [result, error, args[1], loaded[_TASKS], builder.add(first, args[2]), *rest]
        kind = ir.FunctionType(ir.IntType(32), [value.type for value in given])
        return builder.call(builder.inttoptr(loaded[_CODE], kind.as_pointer()), given)

    return types.int32(words, types.int64, types.int64), generate


@helper()
def _work(words: Array, worker: int) -> None:
    for _ in range(words[_TASKS]):
        task = _take_task(words)
        if task >= words[_TASKS]:
            break
        status = _call(words, task, worker * words[_SCRATCH_BYTES])
        if status != 0 and status != _RETURNED_NONE:
            words[_FAILED] = 1


@jit()
def _in_turn(words: Array) -> None:
    _work(words, np.int64(0))


@jit(parallel=True)
def _in_parallel(words: Array, workers: int) -> None:
    for worker in prange(workers):
        _work(words, np.int64(worker))
