"""The one module that touches `numba.cuda`: compiling, launching, and what all kernels share.

A kernel receives each tensor as a bare pointer to its dense memory, each integer as int32 and each
float as float32. Describing a tensor to Numba as an array would cost more than the launch itself.
Kernels must not mention a Python float or `/` between integers, which would bring float64 into the
PTX, or use `range` with a step, which divides in 64 bits. Numba widens integer arithmetic to 64
bits, and `index` narrows it again.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
import struct
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 still looks it up under NumPy 2.5
    np.row_stack = np.vstack

import numba
from numba import config, cuda

from perfnb.kernels import backends, bfloat16, usage
from perfnb.kernels.layouts import flat

__all__ = ["cuda"]

Kernel = Callable[..., None]
"""A plain function. It may close over numbers, which become constants in the compiled code."""

MAX_THREADS = 256
ZERO: Any = np.float32(0)
ONE: Any = np.float32(1)

_ELEMENT_TYPES = {
    torch.float32: numba.float32,
    torch.bfloat16: numba.uint16,
    torch.uint8: numba.uint8,
    torch.int32: numba.int32,
    torch.int64: numba.int64,
}


@dataclass
class Grid:
    """Tests make both small, since the simulator runs each thread as a Python thread."""

    threads: int = MAX_THREADS
    """Per block: a power of two."""
    blocks: int = 1024
    """Enough to fill any current device. It is fixed, so that sums have the same order on all."""


GRID = Grid()


def device_function(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels call. It is always inlined, so that constants reach it."""
    options = {} if config.ENABLE_CUDASIM else {"forceinline": True}
    return cuda.jit(device=True, **options)(function)


_load_bfloat16, _store_bfloat16 = device_function(bfloat16.load), device_function(bfloat16.store)


@device_function
def load(array: Any, at: int) -> Any:
    """An element as float32; a uint16 array holds bfloat16."""
    if isinstance(array[at], np.uint16):
        return _load_bfloat16(array, at)
    return np.float32(array[at])


@device_function
def store(array: Any, at: int, value: Any) -> None:
    if isinstance(array[at], np.uint16):  # decided when compiling, so nothing is read
        _store_bfloat16(array, at, value)
    else:
        array[at] = value


@device_function
def index(value: int) -> Any:
    """Narrow an integer, so that the arithmetic behind it runs in 32 bits."""
    return np.int32(value)


@device_function
def offset(start: int, count: int, stride: int) -> Any:
    """`start + count * stride` as one 32-bit instruction."""
    return index(index(start) + index(index(count) * index(stride)))


@device_function
def split(value: int, size: int) -> tuple[Any, Any]:
    """divmod for indices. In 32 bits, since a GPU divides 64-bit integers in software."""
    divisor = max(np.uint32(size), np.uint32(1))  # which removes Numba's branch for zero
    quotient = index(np.uint32(value) // divisor)
    return quotient, index(value - quotient * size)


def launch_over(kernel: Kernel, elements: int, *args: Any) -> None:
    """Launch a kernel that strides over `elements` by the size of the grid."""
    launch(kernel, min(-(-elements // GRID.threads), GRID.blocks), *args)


def launch(kernel: Kernel, blocks: int, *args: Any) -> None:
    """Launch on torch's current stream of the first argument's device, and do not wait."""
    if config.ENABLE_CUDASIM:
        cuda.jit(kernel)[blocks, GRID.threads](*map(_simulated, args))
        return
    device, kinds = args[0].get_device(), kinds_of(args)
    values: list[Any] = []
    for argument in args:
        if isinstance(argument, tuple):
            values += argument
        else:
            values.append(argument.data_ptr() if isinstance(argument, Tensor) else argument)
    stream = torch.cuda.current_stream(device).cuda_stream
    _launcher(kernel, kinds, device)(blocks, GRID.threads, stream, values)


def _simulated(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return flat(argument).numpy()
    return np.float32(argument) if isinstance(argument, float) else argument


def kinds_of(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A key for the arguments' types that is quick to make: a dtype, a length or a Python type."""
    return tuple(
        [
            a.dtype if isinstance(a, Tensor) else len(a) if isinstance(a, tuple) else type(a)
            for a in args
        ]
    )


def signature(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """The Numba types for the result of `kinds_of`."""

    def numba_type(kind: Any) -> Any:
        if isinstance(kind, torch.dtype):
            return numba.types.CPointer(_ELEMENT_TYPES[kind])
        if isinstance(kind, int):
            return numba.types.UniTuple(numba.int32, kind)
        return numba.float32 if kind is float else numba.int32

    return tuple(map(numba_type, kinds))


class _Launcher:
    """Hands a compiled kernel straight to the driver.

    Numba's own launch inspects the context and converts each argument in Python. For a fused block
    that takes longer than a fast GPU needs for the work.
    """

    def __init__(self, compiled: Any, kinds: tuple[Any, ...]) -> None:
        from cuda.bindings import driver  # the simulator runs without it

        self._driver, self._compiled = driver, compiled  # which keeps the code loaded
        (overload,) = compiled.overloads.values()
        self._function = driver.CUfunction(int(overload.library.get_cufunc().handle))
        self._context = _checked(driver.cuCtxGetCurrent())[1]
        # The driver takes a pointer to each parameter, and a tuple is one parameter per item.
        codes = [code for kind in kinds for code in _struct_codes(kind)]
        self._pack = struct.Struct("=" + "".join(codes)).pack_into
        self._slots = (ctypes.c_uint64 * len(codes))()
        first = ctypes.addressof(self._slots)
        self._pointers = (ctypes.c_void_p * len(codes))(*range(first, first + 8 * len(codes), 8))
        self._lock = threading.Lock()

    def __call__(self, blocks: int, threads: int, stream: int, values: list[Any]) -> None:
        driver, pointers = self._driver, ctypes.addressof(self._pointers)
        # The current context is per thread, and backward runs on a thread of autograd's.
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            with self._lock:  # the driver has copied the parameters when it returns
                self._pack(self._slots, 0, *values)
                grid = blocks, 1, 1, threads, 1, 1
                _checked(driver.cuLaunchKernel(self._function, *grid, 0, stream, pointers, 0))
        finally:
            driver.cuCtxPopCurrent()


def _struct_codes(kind: Any) -> list[str]:
    """Return how to pack an argument, in slots of eight bytes."""
    if isinstance(kind, torch.dtype):
        return ["Q"]
    return ["f4x"] if kind is float else ["i4x"] * (kind if isinstance(kind, int) else 1)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise RuntimeError(f"The CUDA driver could not launch a perfnb kernel: {result[0].name}.")
    return result


@cache
def _launcher(kernel: Kernel, kinds: tuple[Any, ...], device: int) -> _Launcher:
    # torch selects the device first, since on first use Numba would not restore the one before.
    with usage.setting_up(backends.LOADING), torch.cuda.device(device), cuda.gpus[device]:
        return _Launcher(_compiled(kernel, kinds), kinds)


def _compiled(kernel: Kernel, kinds: tuple[Any, ...]) -> Any:
    """Compile for the current context's device, or load from Numba's disk cache.

    That cache names its files after the function, and does not notice a new driver, a change in a
    device function's file or, in older releases, a new numba-cuda. So we compile a copy whose name
    has a digest of them. With one entry to a file, ranks that compile at once cannot mix them up.
    """
    constants = [cell.cell_contents for cell in kernel.__closure__ or ()]
    digest = hashlib.sha256(repr((_toolchain(), _sources(), kinds, constants)).encode())
    copy = types.FunctionType(kernel.__code__, kernel.__globals__, closure=kernel.__closure__)
    copy.__qualname__ = f"{kernel.__name__}_{digest.hexdigest()[:16]}"
    try:
        return cuda.jit(signature(kinds), cache=True)(copy)
    except (RuntimeError, OSError):  # no cache folder can be written; other errors recur
        return cuda.jit(signature(kinds))(copy)


def _toolchain() -> tuple[Any, ...]:
    return (
        importlib.metadata.version("numba-cuda"),
        cuda.cudadrv.driver.driver.get_version(),
        cuda.get_current_device().compute_capability,
    )


@cache
def _sources() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
