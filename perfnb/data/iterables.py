"""What can be known about a source of batches without iterating it.

A hidden `iter()` of a DataLoader would draw from the global generator and change the run.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from perfnb.errors import PerfnbError
from perfnb.recording.interrupts import interrupts_deferred


def length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # a DataLoader has __len__ even if its data has none
        return None


def start(source: Iterable[Any], iterate: Callable[[Any], Iterator[Any]] = iter) -> Iterator[Any]:
    """`iter(source)`, without losing a Ctrl-C that arrives while it forks workers."""
    with interrupts_deferred() if getattr(source, "num_workers", 0) else contextlib.nullcontext():
        return iterate(source)


def is_one_shot(source: Any) -> bool:
    if isinstance(source, Iterator):
        # Some loaders are their own iterator, and start over in __iter__. Those have a length.
        return length(source) is None or isinstance(source, _BaseDataLoaderIter)
    return getattr(source, "_one_shot", False) is True


def check_source(name: str, source: Any) -> None:
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        hint = "call it first" if callable(source) else "pass a DataLoader or a list of batches"
        raise PerfnbError(f"{name} is a {type(source).__name__}, which is not iterable; {hint}.")
    if isinstance(source, DataLoader) and source.num_workers:
        _check_workers_can_import(source)


def _check_workers_can_import(loader: DataLoader[Any]) -> None:
    context = loader.multiprocessing_context
    method = (
        context.get_start_method()
        if context is not None
        else multiprocessing.get_start_method(allow_none=True)
        or multiprocessing.get_all_start_methods()[0]
    )
    if method == "fork" or hasattr(sys.modules["__main__"], "__file__"):
        return
    finder = _CellFinder(io.BytesIO())
    # The DataLoader gives its own clear error for objects that cannot be pickled.
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        finder.dump((loader.dataset, loader.collate_fn, loader.worker_init_fn))
    if finder.found:
        raise PerfnbError(
            f"{finder.found} is defined in a cell, so workers started by {method!r} cannot import "
            "it; move it to a .py file, use num_workers=0 with prefetch, or pass "
            "multiprocessing_context='fork'."
        )


class _CellFinder(pickle.Pickler):
    """A pickler that looks for code defined in `__main__`. It skips arrays, and keeps no output."""

    found = ""

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__":
            self.found = self.found or obj.__qualname__
        skip = self.found or isinstance(obj, torch.Tensor | np.ndarray | bytes)
        return "" if skip else None
