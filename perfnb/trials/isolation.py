"""Runs a trial in a forked copy of this process.

A trial that crashes or overruns can then be killed, and cannot change the allocator for the next.
Unlike a fresh interpreter, a fork starts at once and has the notebook's objects and imports.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import platform
import random
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from perfnb.kernels.usage import allow_threads
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.trials.interleaving import describe

T = TypeVar("T")

_OMP_PAUSE_SOFT = _PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0
"""The time that an interrupted trial gets to store its run."""


class OutOfTime(Exception):
    """A trial was stopped at its deadline."""


def _openmp_runtimes() -> list[ctypes.CDLL]:
    """Return the loaded copies of libgomp, whose thread pool hangs a fork unless it is paused."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    mapped = (line.split(maxsplit=5)[-1] for line in maps.splitlines())
    paths = {path for path in mapped if Path(path).name.startswith("libgomp")}
    return [ctypes.CDLL(path) for path in paths]


def _obstacle(device: torch.device) -> str | None:
    """Return the reason why a trial on `device` cannot be forked, or None."""
    if device.type != "cpu":
        return f"{device.type.upper()} does not survive a fork"
    if platform.libc_ver()[0] != "glibc":
        return "this system's C library is not glibc"
    try:
        pausable = all(hasattr(lib, "omp_pause_resource_all") for lib in _openmp_runtimes())
    except OSError:
        pausable = False
    return None if pausable else "this OpenMP runtime cannot be made safe to fork"


class Isolation:
    """Runs trials in child processes if possible, and otherwise in this process."""

    def __init__(self, device: torch.device) -> None:
        self.obstacle = _obstacle(device)

    def run(self, work: Callable[[], T], deadline: float | None = None) -> T:
        return work() if self.obstacle else forked(work, deadline)

    def prove(self, work: Callable[[], T], seconds: float) -> T | None:
        """Check that `work` also runs in a child, which lacks our threads. If not, stop forking."""
        if self.obstacle is None:
            try:
                return forked(work, time.perf_counter() + seconds)
            except OutOfTime:
                self.obstacle = "the job hangs in a forked process"
            except Exception as error:  # noqa: BLE001 - the fork caused it, whatever it is
                self.obstacle = f"the job fails in a forked process, with {describe(error)}"
        return None


def forked(work: Callable[[], T], deadline: float | None = None) -> T:
    """Call `work` in a child process, which is killed at `deadline`, a perf_counter time."""
    for library in _openmp_runtimes():
        library.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # it starts again when it is next needed
    _flush()
    reader, writer = Pipe(duplex=False)
    group, draws = 0, random.getstate()
    try:
        with interrupts_deferred(), ExitStack() as stack:
            # Block SIGINT, so that Ctrl-C cannot make the new child unwind into its parent's code.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # for other threads
                group = os.fork()
            if not group:
                _serve(work, writer, draws)
            # The child gets its own process group, so that its DataLoader workers die with it.
            # Parent and child both set it, since either may run first.
            with suppress(OSError):
                os.setpgid(group, group)
            writer.close()
        try:
            failed, result = _receive(reader, group, deadline)
        except KeyboardInterrupt:
            _send_signal(group, signal.SIGINT)
            reader.poll(_GRACE_SECONDS)
            raise
    finally:
        with interrupts_deferred():
            reader.close()
            writer.close()
            if group:
                _send_signal(group, signal.SIGKILL)
                with suppress(ChildProcessError):
                    os.waitpid(group, 0)
    if failed:
        raise result
    return result


def _send_signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def _receive(reader: Connection, child: int, deadline: float | None) -> tuple[bool, Any]:
    while True:
        left = _POLL_SECONDS if deadline is None else deadline - time.perf_counter()
        if left <= 0:
            raise OutOfTime
        if reader.poll(min(left, _POLL_SECONDS)):
            break
    try:
        answer = reader.recv()
    except EOFError:
        raise RuntimeError("The trial's process was killed.") from None
    # Until its memory is released, the child would take a core from the next trial.
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    return answer


def _end_with_parent() -> None:
    """Die when the parent does, so that a restarted kernel leaves no trial running."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _serve(work: Callable[[], Any], writer: Connection, draws: Any) -> NoReturn:
    try:
        _end_with_parent()
        os.setpgid(0, 0)
        # Numba ends a process whose parent has used OpenMP, not knowing that the pool is gone, so
        # the work is done by a grandchild. The child can then also report a crash.
        if worker := os.fork():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                writer.send((True, RuntimeError(f"The trial's process ended early ({how}).")))
        else:
            _end_with_parent()
            random.setstate(draws)  # Python seeds it anew in every child
            allow_threads()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            answer = _attempt(work)
            _flush()
            writer.send(answer)
    except BaseException:  # noqa: BLE001 - nothing may unwind into the parent's code
        os._exit(1)
    os._exit(0)


def _attempt(work: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return False, work()
    except BaseException as error:  # noqa: BLE001 - the parent raises it
        try:
            sent = pickle.loads(pickle.dumps(error))
        except Exception:  # noqa: BLE001 - an exception's own code can raise anything
            sent = RuntimeError(describe(error))
        sent.add_note("In a trial's process:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return True, sent


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # closed, or absent
            stream.flush()
