"""The one module that touches `numba.cuda`: compiling, launching, and what all kernels share.

Kernels take flat arrays and 64-bit integers, and loop with the grid as their stride, so any grid
gives the same result. They must not mention a Python float or `/` between integers, which would
bring float64 into the PTX.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 still looks it up under NumPy 2.5
    np.row_stack = np.vstack

from numba import config, cuda

from perfnb.kernels import backends, bfloat16, usage
from perfnb.kernels.layouts import flat

__all__ = ["cuda"]

MAX_THREADS = 256
ZERO: Any = np.float32(0)


@dataclass
class Grid:
    """Tests make both small, since the simulator runs each thread as a Python thread."""

    threads: int = MAX_THREADS
    """Per block: a power of two."""
    blocks: int = 1024
    """Enough to fill any current device. It is fixed, so that sums have the same order on all."""


GRID = Grid()
_compiled: set[Any] = set()
kernel: Callable[[Callable[..., None]], Any] = cuda.jit


def device_function(function: Callable[..., Any]) -> Any:
    return cuda.jit(device=True)(function)


@cache
def accessors(dtype: torch.dtype) -> tuple[Any, Any]:
    """The device functions `load(array, at)` and `store(array, at, value)` for a dtype."""
    if dtype == torch.bfloat16:
        return device_function(bfloat16.load), device_function(bfloat16.store)
    return device_function(bfloat16.load_plain), device_function(bfloat16.store_plain)


@device_function
def split(index: int, size: int) -> tuple[Any, Any]:
    """divmod for indices. In 32 bits, since a GPU divides 64-bit integers in software."""
    quotient = np.int64(np.uint32(index) // np.uint32(size))
    return quotient, index - quotient * size


def launch_over(kernel: Any, elements: int, *args: Any) -> None:
    """Launch with a thread for each element, as far as the grid goes."""
    launch(kernel, -(-elements // GRID.threads), *args)


def launch(kernel: Any, blocks: int, *args: Any) -> None:
    """On torch's current stream, on the tensors' own memory, and without waiting."""
    # Numba warns of a grid under 128 blocks; the spare ones find no work and end at once.
    blocks = min(max(blocks, 128), GRID.blocks)
    if config.ENABLE_CUDASIM:
        kernel[blocks, GRID.threads](*(_as(a, torch.Tensor.numpy) for a in args))
        return
    device = next(a.device for a in args if isinstance(a, torch.Tensor))
    # The current device is per thread, and backward runs on a thread of autograd's.
    with torch.cuda.device(device), cuda.gpus[device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
        arrays = [_as(a, lambda t: cuda.as_cuda_array(t, sync=False)) for a in args]
        if kernel in _compiled:
            kernel[blocks, GRID.threads, stream](*arrays)
            return
        with usage.setting_up(backends.LOADING):
            kernel[blocks, GRID.threads, stream](*arrays)
        _compiled.add(kernel)


def _as(argument: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    return convert(flat(argument)) if isinstance(argument, torch.Tensor) else argument
