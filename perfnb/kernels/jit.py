"""How CPU kernels are compiled and put on threads. Importing this loads Numba."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import numpy.typing as npt
import torch
from numba.core.compiler import Compiler
from numba.extending import overload

from perfnb.kernels import backends, bfloat16, usage
from perfnb.kernels.layouts import flat

Array = npt.NDArray[Any]
ZERO: Any = np.float32(0)

_MAX_TASKS = 64
_MIN_THREADED_ELEMENTS = 1 << 16
_ready: set[tuple[Any, ...]] = set()
usage.allow_threads()


class _DistinctArrays(Compiler):
    """Promises LLVM that no array a kernel writes overlaps another argument, like C's `restrict`.

    Without it a loop over many arrays needs more overlap checks than LLVM will emit, and stays
    scalar: the fused block's backward pass is then ten times slower.
    """

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


def jit(parallel: bool = False, exact: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile lazily, with a disk cache. `exact` keeps IEEE order, operation by operation."""
    options = {
        "nogil": True,
        "parallel": parallel,
        "pipeline_class": _DistinctArrays,
        "error_model": "numpy",
        # These two let sums vectorise. The other fastmath flags would break NaN and infinity.
        "fastmath": False if exact else {"reassoc", "contract"},
    }

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            dispatcher = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache can be written
            dispatcher = numba.njit(**options)(function)
        usage.dispatchers.append(dispatcher)
        return dispatcher

    return compile_lazily


def load(array: Array, at: Any) -> Any:
    """An element as float32; a uint16 array holds bfloat16."""
    return (bfloat16.load if array.dtype == np.uint16 else bfloat16.load_plain)(array, at)


def store(array: Array, at: Any, value: Any) -> None:
    (bfloat16.store if array.dtype == np.uint16 else bfloat16.store_plain)(array, at, value)


@overload(load, strict=False)
def _compiled_load(array: Any, at: Any) -> Any:
    return bfloat16.load if array.dtype == numba.uint16 else bfloat16.load_plain


@overload(store, strict=False)
def _compiled_store(array: Any, at: Any, value: Any) -> Any:
    return bfloat16.store if array.dtype == numba.uint16 else bfloat16.store_plain


def task_count(rows: int) -> int:
    """Split work by its size alone, so that sums do not depend on the number of threads."""
    return max(1, min(rows, _MAX_TASKS))


def launch(one: Any, threaded: Any, tasks: int, elements: int, *args: Any) -> None:
    """Run `one(task, tasks, *args)` for every task, or `threaded(tasks, *args)` if that pays.

    Tensors arrive as flat arrays. Only the main thread of the first process goes parallel: Numba's
    pool kills a forked DataLoader worker, and one of its back ends aborts when two threads enter.
    """
    args = tuple(flat(a).numpy() if isinstance(a, torch.Tensor) else a for a in args)
    threads = torch.get_num_threads()
    if (
        threads == 1
        or elements < _MIN_THREADED_ELEMENTS
        or os.getpid() != usage.threaded_pid
        or threading.current_thread() is not threading.main_thread()
    ):
        _compile(one, 0, tasks, *args)
        for task in range(tasks):
            one(task, tasks, *args)
        return
    try:
        _compile(threaded, tasks, *args)
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        threaded(tasks, *args)
    finally:
        # Numba shares torch's OpenMP pool, and resets its size when it starts.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _compile(kernel: Any, *args: Any) -> None:
    """Compile before the call, so that a run can record the time under `setup`."""
    key = (kernel, *(a.dtype for a in args if isinstance(a, np.ndarray)))
    if key not in _ready and not numba.config.DISABLE_JIT:
        with usage.setting_up(backends.LOADING):
            kernel.compile(tuple(map(numba.typeof, args)))
        _ready.add(key)
