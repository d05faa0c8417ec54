"""The recorder: a loop tells it what is happening, and it tells its listeners now and then."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from perfnb.recording import background
from perfnb.recording.gauges import MemoryGauge
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.recording.timeline import Clock, DeviceTimeline, Phases, Timeline
from perfnb.records.masking.fields import mask_record
from perfnb.records.record import GAUGE_COLUMNS, Record

Gauge = Callable[[], Mapping[str, float]]


class Listener(Protocol):
    interval: float
    """The least time between updates, in seconds."""

    def update(self, record: Record) -> None: ...
    def close(self, record: Record) -> None: ...


class Recorder:
    """The run's clock starts when this is made, in the phase `setup`."""

    def __init__(self, record: Record, clock: Clock = time.perf_counter) -> None:
        self.record = record
        self.gauges: list[Gauge] = [MemoryGauge()]
        self._clock = clock
        self._host = Timeline(record, clock)
        self.origin = time.perf_counter()
        """Where the record's spans count from."""
        self.timeline: Phases = self._host
        self._due: dict[Listener, float] = {}
        self._next_due = math.inf
        self._announced: str | None = None
        self.conclusions: list[Callable[[], None]] = []
        """Called when the run has ended and all its time is booked, before listeners close."""
        self.steps_ended = 0
        """On CUDA this runs ahead of the record's rows."""
        self.after_step: Callable[[], None] = lambda: None

    def follow_device(self, record_event: Callable[[], Any]) -> None:
        """From here on, take times from the events that `record_event` puts on a stream."""
        self.timeline = DeviceTimeline(self._host, self._clock, record_event)

    def listen(self, listener: Listener) -> None:
        self._due[listener] = self._next_due = -math.inf

    def describe(
        self,
        *,
        name: str | None = None,
        config: Mapping[str, Any] | None = None,
        environment: Mapping[str, Any] | None = None,
        directions: Mapping[str, str] | None = None,
        planned_steps: int | None = None,
        planned_epochs: int | None = None,
    ) -> None:
        """Say what the run is. Mappings are merged in, and None leaves a field as it is."""
        record = self.record
        record.name = name or record.name
        record.config.update(config or {})
        record.environment.update(environment or {})
        record.bests.directions.update(directions or {})
        if planned_steps is not None:
            record.planned_steps = planned_steps
        if planned_epochs is not None:
            record.planned_epochs = planned_epochs

    def note(self, topic: str, text: str) -> None:
        """Set the report's note on a topic."""
        self.record.notes[topic] = text

    def add_metric(self, name: str, value: float, step: int, epoch: int, whole_phase: bool) -> None:
        self.record.add_metric(name, value, step, epoch, whole_phase)

    def announce(self, activity: str) -> None:
        """Tell every listener at once what the set-up is busy with, unless that is old news."""
        self.record.activity = activity
        if activity != self._announced or self._clock() >= self._next_due:
            self.timeline.switch(self.timeline.phase)
            self._update(math.inf)

    def end_step(self, epoch: int, samples: int) -> None:
        self.timeline.end_step(epoch, samples)
        self.steps_ended += 1
        self.after_step()
        self.tick()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Book the block under `perfnb`."""
        phase = self.timeline.phase
        self.timeline.switch("perfnb")
        try:
            yield
        finally:
            self.timeline.switch(phase)

    def tick(self) -> None:
        """Between steps: update the listeners that are due, and book that under `perfnb`."""
        now = self._clock()
        if now >= self._next_due:
            with self.aside():
                self._update(now)

    def sample_gauges(self) -> None:
        values = {"time": self.record.wall, "step": max(0, len(self.record.steps) - 1)}
        for gauge in self.gauges:
            values.update(gauge())
        self.record.gauges.append(*(values.get(name, math.nan) for name in GAUGE_COLUMNS))

    def _update(self, due_by: float) -> None:
        with interrupts_deferred():
            self._announced = self.record.activity
            self.sample_gauges()
            mask_record(self.record)
            for listener, due in self._due.items():
                if due <= due_by:
                    listener.update(self.record)
                    self._due[listener] = self._clock() + listener.interval
            self._next_due = min(self._due.values(), default=math.inf)

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the block ends, the run gets its status and every listener is closed."""
        try:
            with background.reporting_to(self.record, self.origin):
                yield
        except BaseException as error:
            self._finish(error)
            raise
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        record = self.record
        with interrupts_deferred(), ExitStack() as closing:
            for listener in reversed(self._due):
                closing.callback(listener.close, record)
            closing.callback(mask_record, record)  # after the conclusions, before the listeners
            record.activity, record.status = "", "failed"
            if isinstance(error, KeyboardInterrupt):
                record.status = "interrupted"
            elif error is not None:
                record.error = "".join(traceback.format_exception_only(error)).strip()
            try:
                self.timeline.settle()
            except RuntimeError:
                # After a CUDA error its events fail too; that must not hide the first error.
                if error is None:
                    raise
            if error is None:
                record.status = "finished"
            for conclude in self.conclusions:
                conclude()
