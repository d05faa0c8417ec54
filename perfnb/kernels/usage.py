"""Reports to the run which implementation each op used, and which time was set-up."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from perfnb.kernels.layouts import is_packed

Use = tuple[str, str, str, str, str, str]
"""op, device, dtype, layout, ran, why"""


class Observer(Protocol):
    def count(self, use: Use, /) -> None: ...
    def setting_up(self, activity: str, note: str = "") -> AbstractContextManager[None]: ...


_observer: ContextVar[Observer | None] = ContextVar("perfnb_kernel_observer", default=None)

_may_compile = ContextVar("perfnb_may_compile", default=True)

# `jit` and `tasks` keep these here, so that other modules can reach them without importing Numba.
dispatchers: list[Any] = []
threaded_pid = 0


class NotCompiled(BaseException):
    """A kernel is not in the disk cache. Numba would wrap an `Exception` in one of its own."""


def allow_threads() -> None:
    """Let the CPU kernels run on several threads in this process, but not in its forks."""
    global threaded_pid
    threaded_pid = os.getpid()


@contextmanager
def without_compiling() -> Iterator[None]:
    """In the block, a CPU kernel that would have to be compiled raises `NotCompiled`."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


def before_compiling() -> None:
    if not _may_compile.get():
        raise NotCompiled


def compile_counts() -> tuple[int, int]:
    """How many kernels this process has (compiled, loaded from the disk cache)."""
    loaded = sum(d.stats.cache_hits.total() for d in dispatchers)
    return sum(len(d.overloads) for d in dispatchers) - loaded, loaded


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    before = _observer.get()
    try:
        _observer.set(observer)
        yield
    finally:
        _observer.set(before)  # not `reset`, since a generator's block may end in another context


class Tally:
    """An observer that also keeps what it passes on."""

    def __init__(self) -> None:
        self.uses: list[Use] = []
        self._outer = _observer.get()

    def count(self, use: Use) -> None:
        self.uses.append(use)
        if self._outer is not None:
            self._outer.count(use)

    def setting_up(self, activity: str, note: str = "") -> AbstractContextManager[None]:
        return nullcontext() if self._outer is None else self._outer.setting_up(activity, note)


def repeat(uses: list[Use]) -> None:
    if (observer := _observer.get()) is not None:
        for use in uses:
            observer.count(use)


def count(op: str, x: Tensor, ran: str, why: str) -> None:
    if not torch.compiler.is_compiling() and (observer := _observer.get()) is not None:
        has_strides = x.layout == torch.strided and not x.is_nested
        layout = "channels-last" if has_strides and is_packed(x) else "NCHW"
        observer.count((op, x.device.type, str(x.dtype).removeprefix("torch."), layout, ran, why))


def setting_up(activity: str, note: str = "") -> AbstractContextManager[None]:
    """`activity` is shown meanwhile, and `note` is a sentence for the report."""
    observer = _observer.get()
    return nullcontext() if observer is None else observer.setting_up(activity, note)
