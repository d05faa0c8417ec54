"""Interrupts the main thread once a deadline has passed, even in a sleep."""

from __future__ import annotations

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType

from perfnb.probes import frames
from perfnb.probes.patches import never_compiled

_RETRY = 0.05
_MOST_DELAY = 30
"""The seconds for which the interrupt waits for a safe point."""
_DELICATE = (
    *("importlib", "torch.optim", "torch.serialization"),
    *(f"perfnb.{part}" for part in ("api", "tuning", "probes", "recording", "loops.limits")),
)
"""Code that must not be left half done."""


@contextmanager
def watchdog(due: Callable[[], float], interrupt: Callable[[FrameType], None]) -> Iterator[None]:
    """From `due()` on, call `interrupt` on this thread again and again, so that it can raise.

    It does nothing on any thread but the main one, as only that can handle a signal.
    """
    # SIGALRM, SIGUSR1 and SIGUSR2 are the user's or a cluster's, and SIGURG is the sampler's.
    number = getattr(signal, "SIGVTALRM", None) or signal.Signals["SIGBREAK"]
    main, ended = threading.main_thread(), threading.Event()
    if threading.current_thread() is not main or signal.getsignal(number) != signal.SIG_DFL:
        yield
        return
    ident = threading.get_ident()

    @never_compiled
    def handle(_: int, frame: FrameType | None) -> None:
        late = time.perf_counter() - due()
        if frame and not ended.is_set() and late >= 0 and (late > _MOST_DELAY or _is_safe(frame)):
            interrupt(frame)

    def wait() -> None:
        while not ended.wait(min(1.0, max(_RETRY, due() - time.perf_counter()))):
            if time.perf_counter() < due():
                continue
            if hasattr(signal, "pthread_kill"):
                signal.pthread_kill(ident, number)
            else:
                _thread.interrupt_main(number)

    thread = threading.Thread(target=wait, name="perfnb-watchdog", daemon=True)
    signal.signal(number, handle)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if signal.getsignal(number) is handle:
            signal.signal(number, signal.SIG_IGN)  # discards one that is on its way
            signal.signal(number, signal.SIG_DFL)


def _is_safe(innermost: FrameType) -> bool:
    if frames.origin(innermost.f_code.co_filename).startswith(("perfnb.", "contextlib")):
        return False
    for frame in takewhile(lambda f: not frames.is_users(f.f_code), frames.outwards(innermost)):
        code = frame.f_code
        module = frames.origin(code.co_filename)
        is_importing = code.co_filename.startswith("<frozen importlib")
        if module.startswith(_DELICATE) or is_importing or code.co_name == "__del__":
            return False
    return True
