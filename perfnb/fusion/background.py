"""Compiles kernels into Numba's disk cache in another process, while training goes on.

That process runs the kernels' checks. It starts at the lowest priority, where it takes next to
nothing from a short run, and may outlive that run. A run that lasts will repay the compiling, so
then it starts again at normal priority. What it has cached by then is kept.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

Check = tuple[Any, ...]
"""A function of `agreement`, and its arguments."""

_GATHERING_SECONDS = 1.0
"""One process then serves all the kernels of a step, and a shorter run compiles nothing."""
_PATIENT_SECONDS = 20.0
_LONGEST_STEP = 5.0
"""A longer gap is a pause, as between a notebook's cells, and does not count as waiting."""
_PROGRAM = """
import pickle, sys
sys.path[:] = pickle.loads(bytes.fromhex(sys.argv[1]))
import torch
torch.set_num_threads(1)
for function, *arguments in pickle.loads(bytes.fromhex(sys.argv[2])):
    function(*arguments)
from perfnb.kernels import tasks
tasks.compile_threaded_loop()
"""


def _start(checks: list[Check], is_urgent: bool) -> Any:
    arguments = (pickle.dumps(value).hex() for value in (sys.path, checks))
    nowhere: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = psutil.Popen([sys.executable, "-P", "-c", _PROGRAM, *arguments], **nowhere)
    if not is_urgent:
        with suppress(psutil.Error):
            process.nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
    return process


class Compiler:
    def __init__(
        self, start: Callable[..., Any] = _start, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._start, self._clock, self._lock = start, clock, threading.Lock()
        self._seen: set[Check] = set()
        self._waiting: list[Check] = []
        self._running: list[Check] = []
        self._process: Any = None
        self._asked_at, self._waited, self._is_urgent = 0.0, 0.0, False

    def accepts(self, check: Check) -> bool:
        """Take on a check, unless that has been tried."""
        with self._lock:
            if check in self._seen:
                return False
            if not (self._waiting or self._running):
                self._asked_at, self._waited, self._is_urgent = self._clock(), 0.0, False
            self._seen.add(check)
            self._waiting.append(check)
            return True

    def is_working_on(self, check: Check) -> bool:
        """Each call also moves the work on, so it needs no thread."""
        with self._lock:
            before, self._asked_at = self._asked_at, self._clock()
            waited = self._waited = self._waited + min(self._asked_at - before, _LONGEST_STEP)
            if self._running and self._process.poll() is not None:
                self._running = []
            if self._running and waited > _PATIENT_SECONDS and not self._is_urgent:
                self._process.kill()
                self._process.wait()
                self._running, self._waiting = [], self._running + self._waiting
            if self._waiting and not self._running and waited > _GATHERING_SECONDS:
                checks, self._waiting = self._waiting, []
                self._is_urgent = waited > _PATIENT_SECONDS
                with suppress(OSError):  # the caller then compiles them itself
                    self._process, self._running = self._start(checks, self._is_urgent), checks
            return check in self._waiting or check in self._running


compiler = Compiler()
if hasattr(os, "register_at_fork"):  # a fork cannot wait for its parent's process
    os.register_at_fork(after_in_child=compiler.__init__)  # type: ignore[misc]
