"""Puts the parts together for one profiled block, and takes them apart again."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from perfnb.diagnosis.watching import Watcher
from perfnb.observing.gaps import Gaps
from perfnb.observing.hooks import Hooks
from perfnb.observing.journal import IDLE, Journal
from perfnb.observing.reader import Reader
from perfnb.observing.tracing import Tracer
from perfnb.observing.witness import Witness
from perfnb.profiling import marks
from perfnb.profiling.interrupts import interrupts_deferred
from perfnb.profiling.recorder import Recorder
from perfnb.profiling.timeline import Clock
from perfnb.profiling.user_metrics import collecting


class _Session(dict[str, Any]):
    """What the user's marks and the sampler talk to. As a dict, it is `perfnb.log`'s inbox."""

    def __init__(self, recorder: Recorder, log_every: int, watcher: Watcher, clock: Clock) -> None:
        gaps = Gaps(watcher.sampler.frames)
        record, began = recorder.record, clock()
        tracer = Tracer(record, recorder.origin, began)
        self.reader = Reader(record, began, log_every, gaps, watcher.samples.add, tracer.step_ended)
        self.reader.saw_loss = watcher.learning.add_loss
        self.journal = Journal(self.reader, clock, tracer)
        self.witness = Witness(recorder, self.journal, self.reader, watcher, gaps)
        self.hooks = Hooks(self.journal, self.reader, self.witness)
        self._thread = get_ident()

    def __setitem__(self, name: str, value: Any) -> None:
        about = self.witness.later(value), self.journal.phase == "validation"
        if about[0] is not None and get_ident() == self._thread:
            # With stamps, so that a value on its way from the device has arrived when it is read.
            now = (
                self.journal.stamp()
                if self.journal.on_device and self.hooks.is_listening()
                else None
            )
            self.journal.add((self.reader.metric, now, now, name, about))

    def place(self, stack: int, seconds: float) -> None:
        self.journal.add((self.reader.sample, None, None, stack, (seconds, self.journal.phase)))

    def set_sampled(self, sampled: bool) -> None:
        self.journal.add((self.reader.set_sampled, None, None, sampled, None))

    def mark_step(self, samples: int | None) -> None:
        if self.hooks.is_listening():
            self.witness.note_epoch()
            self.journal.end_step(0, samples)
            self.witness.marked()

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        journal = self.journal
        if name not in ("data", "validation") or not self.hooks.is_listening():
            yield
            return
        began, journal.phase = journal.stamp(), name
        try:
            yield
        finally:
            journal.phase = IDLE
            journal.add((self.reader.section, began, journal.stamp(), name, None))


class Observation:
    """Feeds a recorder while it is attached, which `bench overhead` does in many short turns."""

    def __init__(
        self,
        recorder: Recorder,
        log_every: int,
        min_op_time: float | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        watcher = self.watcher = Watcher(recorder, None, min_op_time)
        recorder.record.seconds["setup"] = 0.0  # opening the view is no part of the user's block
        session = self._session = _Session(recorder, log_every, watcher, clock)
        recorder.timeline, watcher.steps = session.journal, session
        recorder.conclusions.insert(0, lambda: setattr(watcher, "trained", session.reader.trained))
        self._marks = marks.Marks(recorder.record, session.section, session.mark_step)

    @contextmanager
    def attached(self) -> Iterator[None]:
        session = self._session
        with ExitStack() as stack:
            try:
                with interrupts_deferred():
                    stack.callback(session.witness.forget)
                    stack.enter_context(session.hooks.installed())
                    stack.enter_context(collecting(session))
                    stack.enter_context(marks.listening(self._marks))
                    stack.enter_context(self.watcher.watching())
                yield
            finally:
                with interrupts_deferred():
                    session.journal.phase = IDLE  # an interrupt may have landed inside a hook
                    stack.close()
