"""Puts the parts together for one profiled block, and takes them apart again."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from perfnb.loops.hooks import Hooks
from perfnb.loops.journal import IDLE, Journal
from perfnb.loops.manual_batching import Gaps
from perfnb.loops.reader import Reader
from perfnb.loops.spans import Tracer
from perfnb.loops.witness import Witness
from perfnb.probes.schedule import Watcher
from perfnb.recording import marks
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.recording.recorder import Recorder
from perfnb.recording.timeline import Clock
from perfnb.recording.user_metrics import collecting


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
