"""How CPU kernels are compiled. Importing this loads Numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import numpy.typing as npt
from numba.core.compiler import Compiler
from numba.extending import overload, register_jitable

from perfnb.kernels import bfloat16, usage

Array = npt.NDArray[Any]
ZERO: Any = np.float32(0)


class _DistinctArrays(Compiler):
    """Promises LLVM that no array a kernel writes overlaps another argument, like C's `restrict`.

    Without it a loop over many arrays needs more overlap checks than LLVM will emit, and stays
    scalar: the fused block's backward pass is then ten times slower.
    """

    def define_pipelines(self) -> Any:
        usage.before_compiling()
        self.state.flags.noalias = True
        return super().define_pipelines()


def _options(exact: bool) -> dict[str, Any]:
    return {
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        # These two let sums vectorise. The other fastmath flags would break NaN and infinity.
        "fastmath": False if exact else {"reassoc", "contract"},
    }


def jit(parallel: bool = False, exact: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile lazily, with a disk cache. `exact` keeps IEEE order, operation by operation."""
    options = {**_options(exact), "parallel": parallel, "pipeline_class": _DistinctArrays}

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            dispatcher = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache can be written
            dispatcher = numba.njit(**options)(function)
        if not numba.config.DISABLE_JIT:
            usage.dispatchers.append(dispatcher)
        return dispatcher

    return compile_lazily


def helper(inline: bool = False, exact: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that only kernels call. Its code is cached as part of theirs.

    Unlike a function under `jit`, it is not compiled again for each constant that it is given.
    """
    options = {**_options(exact), "forceinline": inline}
    return register_jitable(**options)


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
