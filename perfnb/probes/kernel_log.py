"""Records which kernels ran, and what compiling them cost."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from perfnb.kernels.usage import compile_counts
from perfnb.recording.recorder import Recorder


class KernelLog:
    """Observes the kernels. Compiling and checks are booked under `setup`, whenever they happen."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.count = recorder.count_kernel
        self._thread = threading.current_thread()
        self._counts_before = compile_counts()
        self._added = self._remark = ""
        self._seconds = 0.0
        self._depth = 0

    @contextmanager
    def setting_up(self, activity: str, note: str = "") -> Iterator[None]:
        self._remark = f" {note}" if note else self._remark
        if threading.current_thread() is not self._thread:  # training is not held up
            yield
            return
        recorder, began = self._recorder, time.perf_counter()
        phase, before = recorder.timeline.phase, recorder.record.activity
        recorder.timeline.switch("setup")
        self._depth += 1
        try:
            if activity and self._depth == 1:
                recorder.announce(activity)
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._seconds += time.perf_counter() - began
                self._note()
            recorder.set_activity(before)
            recorder.timeline.switch(phase)

    def _note(self) -> None:
        compiled, loaded = (
            a - b for a, b in zip(compile_counts(), self._counts_before, strict=True)
        )
        note = report = self._recorder.record.notes.get("kernels", "Off.").removesuffix(self._added)
        if note == "Off." and (compiled or loaded):
            note = report = "Off, but for the image loader's."
        if compiled:
            note += f" Setting up took {self._seconds:.1f} s; the compiled code is now cached."
        elif loaded:
            note += f" Loaded from the disk cache; setting up took {self._seconds:.1f} s."
        note += self._remark
        self._added = note.removeprefix(report)
        self._recorder.note("kernels", note)
