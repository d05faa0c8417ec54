"""Defers Ctrl-C and Stop, so that they neither cut a write short nor get lost during a fork."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Deliver an interrupt at the end of the block. A second one is delivered at once.

    Fork inside such a block, because Python drops what an at-fork handler raises. The child
    process gets its own interrupts at once, and never its parent's.
    """
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    waiting: list[tuple[int, Any]] = []
    pid = os.getpid()

    def hold(number: int, frame: Any) -> None:
        if waiting or os.getpid() != pid:
            previous(number, frame)  # the first stays on hold, in case this one is dropped
        else:
            waiting.append((number, frame))

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    except KeyboardInterrupt:
        waiting.clear()
        raise
    finally:
        signal.signal(signal.SIGINT, previous)
        if waiting and os.getpid() == pid:
            previous(*waiting.pop())
