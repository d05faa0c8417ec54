"""Runs a trial in a forked copy of this process.

A trial that crashes or overruns can then be ended, and none changes the allocator for the next. A
fork, unlike a fresh interpreter, has the notebook's objects, settings and imports, and starts at
once.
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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from perfnb.recording.interrupts import interrupts_deferred
from perfnb.trials.interleaving import describe

T = TypeVar("T")

_OMP_PAUSE_SOFT = _PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0
"""For an interrupted trial to store its run."""


class OutOfTime(Exception):
    """A trial was stopped at its deadline."""


def _openmp_runtimes() -> list[ctypes.CDLL]:
    """GNU's, whose thread pool hangs a forked child unless it is ended first."""
    mapped = (line.split(maxsplit=5)[-1] for line in _maps())
    paths = {path for path in mapped if Path(path).name.startswith("libgomp")}
    return [ctypes.CDLL(path) for path in paths]


def _maps() -> list[str]:
    return Path("/proc/self/maps").read_text(errors="replace").splitlines()


def _obstacle(device: torch.device) -> str | None:
    """Why a trial on `device` cannot be forked, if it cannot."""
    if device.type != "cpu":
        return "CUDA does not survive a fork"
    if platform.libc_ver()[0] != "glibc":
        return "this system's C library is not glibc"
    try:
        pausable = all(hasattr(lib, "omp_pause_resource_all") for lib in _openmp_runtimes())
    except OSError:
        pausable = False
    return None if pausable else "this OpenMP runtime cannot be made safe to fork"


class Isolation:
    """Runs trials in children where it can, and otherwise here."""

    def __init__(self, device: torch.device) -> None:
        self.obstacle = _obstacle(device)

    def run(self, work: Callable[[], T], deadline: float | None = None) -> T:
        return work() if self.obstacle else forked(work, deadline)

    def prove(self, work: Callable[[], T], seconds: float) -> T | None:
        """Try in a child what has just worked here: a job may need threads that a child lacks."""
        if self.obstacle is None:
            try:
                return forked(work, time.perf_counter() + seconds)
            except OutOfTime:
                self.obstacle = "the job hangs in a forked process"
            except Exception as error:  # noqa: BLE001 - whatever it is, it does not happen here
                self.obstacle = f"the job fails in a forked process, with {describe(error)}"
        return None


def forked(work: Callable[[], T], deadline: float | None = None) -> T:
    """What `work` returns or raises in a child, which is killed at `deadline` by perf_counter."""
    for library in _openmp_runtimes():
        library.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # it starts again when it is next needed
    _flush()
    reader, writer = Pipe(duplex=False)
    group, draws = 0, random.getstate()
    try:
        with interrupts_deferred(), _interrupts_blocked():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # for other threads
                group = os.fork()
            if not group:
                _serve(work, writer, draws)
            # A group of its own, so that its loader's workers can be ended with it. Both sides set
            # it, since either may run first.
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


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """On this thread, and so in a child, where one would unwind into its parent's code."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
    """Or a restarted kernel would leave its trial running."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _serve(work: Callable[[], Any], writer: Connection, draws: Any) -> NoReturn:
    try:
        _end_with_parent()
        os.setpgid(0, 0)
        # Numba ends a process whose parent has used OpenMP, not knowing that the pool is gone, so
        # the work is done by a grandchild. That also leaves someone to report a crash.
        if worker := os.fork():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                writer.send((True, RuntimeError(f"The trial's process ended early ({how}).")))
        else:
            _end_with_parent()
            random.setstate(draws)  # Python seeds it anew in every child
            if jit := sys.modules.get("perfnb.kernels.jit"):
                vars(jit)["_pid"] = os.getpid()  # or the kernels would keep to one thread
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
