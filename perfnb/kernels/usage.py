"""Tells a run what ran where, and when the time is going to set-up instead of to a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from perfnb.kernels.layouts import is_packed

Use = tuple[str, str, str, str, str, str]
"""op, device, dtype, layout, ran, why"""


class Observer(Protocol):
    def count(self, use: Use) -> None: ...
    def setting_up(self, activity: str) -> AbstractContextManager[None]: ...


_observer: ContextVar[Observer | None] = ContextVar("perfnb_kernel_observer", default=None)


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def count(op: str, x: Tensor, ran: str, why: str) -> None:
    if not torch.compiler.is_compiling() and (observer := _observer.get()) is not None:
        layout = "channels-last" if x.layout == torch.strided and is_packed(x) else "NCHW"
        observer.count((op, x.device.type, str(x.dtype).removeprefix("torch."), layout, ran, why))


def setting_up(activity: str) -> AbstractContextManager[None]:
    observer = _observer.get()
    return nullcontext() if observer is None else observer.setting_up(activity)
