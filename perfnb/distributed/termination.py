"""Delays the SIGTERM that torchrun sends when a rank dies, until the run is stored."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any

from perfnb.distributed.collectives import RankLost


class Termination:
    """In this block SIGTERM raises `RankLost`, unless disarmed. The signal is resent on exit."""

    def __init__(self) -> None:
        self._armed, self._came = True, False

    def __enter__(self) -> Termination:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # keep a user's handler
            signal.signal(signal.SIGTERM, self)
        return self

    def __call__(self, number: int, frame: Any) -> None:
        self._came, armed, self._armed = True, self._armed, False
        if armed:
            raise RankLost("The rank was terminated, as torchrun does when another has stopped.")

    def disarm(self) -> None:
        self._armed = False

    def __exit__(self, *_: object) -> None:
        handler: object = signal.getsignal(signal.SIGTERM)
        if handler is self:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self._came:
                signal.raise_signal(signal.SIGTERM)


def _forget() -> None:
    """Restore the default handler in a forked child, so that a pool can terminate its workers."""
    if isinstance(signal.getsignal(signal.SIGTERM), Termination):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
