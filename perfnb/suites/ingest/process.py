"""Runs contenders in a fresh interpreter, so that their memory and start-up are their own."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from functools import cache
from typing import IO, Any

import psutil

from perfnb.errors import PerfnbError
from perfnb.suites.ingest.contenders import Contender, Setup

_SAMPLE_SECONDS = 0.1


def serve() -> None:
    """Answer each `Setup` on standard input with the times of its next epoch."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # or anything printed would land among the answers
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    contender = cache(Contender)
    _send(answers, None)
    requests = os.fdopen(os.dup(0), "rb")
    while requests.peek(1):
        try:
            _send(answers, contender(pickle.load(requests)).epoch())
        except PerfnbError as error:
            _send(answers, error)


def _send(pipe: IO[bytes], value: Any) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


class Process:
    """A child interpreter. It imports torch in the background until `wait_until_ready`."""

    def __init__(self) -> None:
        code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        self._child = psutil.Popen(
            [sys.executable, "-c", code, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # an interrupt is for the caller, which then ends this
        )
        self._idle_bytes = 0
        self.peak_bytes = 0
        """The peak memory seen in it and its workers, above what the imports take."""

    def wait_until_ready(self) -> None:
        self._answer()

    def epoch(self, setup: Setup) -> tuple[float, float]:
        _send(self._child.stdin, setup)
        answer = self._answer()
        self._look()
        return answer

    def first_epoch(self, setup: Setup) -> tuple[float, float]:
        """Run an epoch while sampling memory, which would slow down a timed epoch."""
        self._idle_bytes, done = self._memory(), threading.Event()

        def watch() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                self._look()

        thread = threading.Thread(target=watch, name="perfnb-memory", daemon=True)
        thread.start()
        try:
            return self.epoch(setup)
        finally:
            done.set()
            thread.join()

    def _answer(self) -> Any:
        try:
            answer = pickle.load(self._child.stdout)
        except EOFError:
            status = self._child.wait()
            raise RuntimeError(f"A loader's process ended early, with status {status}.") from None
        if isinstance(answer, PerfnbError):
            raise answer
        return answer

    def close(self) -> None:
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()
        self._child.communicate()

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._child, *self._child.children(recursive=True)]
        except psutil.Error:
            return []

    def _memory(self) -> int:
        """Sum the family's memory, counting a page that workers share only once."""
        total = 0
        for process in self._family():
            with suppress(psutil.Error):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)
        return total

    def _look(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self._memory() - self._idle_bytes)
