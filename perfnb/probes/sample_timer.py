"""Calls a function with a thread's frames, innermost first, after a delay."""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from perfnb.probes.frames import outwards
from perfnb.probes.patches import never_compiled
from perfnb.probes.thread_frames import stack_of

OnTick = Callable[[list[FrameType]], None]
_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_char * 64),
    )


class SignalTimer:
    """Runs the callback on the main thread itself, at its next instruction.

    A sampling thread has to wait for the GIL, and so hardly ever sees Python code that runs between
    torch calls. SIGALRM and its timer are the user's, so this has a timer of its own, and SIGURG,
    which does nothing by default. One signal is pending at most: a long call is interrupted once.
    """

    on_thread = True

    def __init__(self, on_tick: OnTick) -> None:
        self._libc = ctypes.PyDLL(None)
        self._timer = ctypes.c_void_p()
        self._delay = (ctypes.c_long * 4)()
        self._open = True
        event = _Event(None, signal.SIGURG, _SIGEV_THREAD_ID, threading.get_native_id())
        if self._libc.timer_create(
            _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
        ):
            raise OSError("no timer is left")

        @never_compiled
        def handler(_: int, frame: FrameType | None) -> None:
            if self._open and frame is not None:
                on_tick(list(outwards(frame)))

        self._handler = handler
        signal.signal(signal.SIGURG, handler)
        signal.siginterrupt(signal.SIGURG, False)

    def set(self, seconds: float) -> None:
        self._delay[2], self._delay[3] = divmod(max(1000, int(seconds * 1e9)), 10**9)
        self._libc.timer_settime(self._timer, 0, self._delay, None)

    def close(self) -> None:
        self._open = False
        self._libc.timer_delete(self._timer)
        if signal.getsignal(signal.SIGURG) is self._handler:
            signal.signal(signal.SIGURG, signal.SIG_DFL)


class ThreadTimer:
    """Runs the callback on a thread of its own. This is the fallback where signals cannot work."""

    on_thread = False

    def __init__(self, on_tick: OnTick) -> None:
        self._on_tick = on_tick
        self._target = threading.get_ident()
        self._delay = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="perfnb-sampler", daemon=True)

    def set(self, seconds: float) -> None:
        self._delay = seconds
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        while not self._closed.wait(self._delay):
            if stack := stack_of(self._target):
                self._on_tick(stack)
            del stack

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join()


def sample_timer(on_tick: OnTick) -> SignalTimer | ThreadTimer:
    if sys.platform == "linux" and _signal_is_free():
        try:
            return SignalTimer(on_tick)
        except (OSError, AttributeError):  # the latter before glibc 2.34
            pass
    return ThreadTimer(on_tick)


def _signal_is_free() -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    # An event loop that listens for signals would have its pipe filled while the cell blocks it.
    if (listener := signal.set_wakeup_fd(-1)) != -1:
        signal.set_wakeup_fd(listener)
    return listener == -1 and signal.getsignal(signal.SIGURG) == signal.SIG_DFL
