"""Keeps Ctrl-C and Stop from tearing a write in two."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Deliver an interrupt at the end of the block. A second one is delivered at once."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    waiting: list[tuple[int, Any]] = []

    def hold(number: int, frame: Any) -> None:
        if waiting:
            previous(*waiting.pop())
        waiting.append((number, frame))

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if waiting:
        previous(*waiting.pop())
