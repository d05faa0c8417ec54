"""Books every moment of a run under exactly one phase."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from perfnb.records.record import PHASES, Record
from perfnb.records.spans import MAX_TRAINING_SPANS, STEP_END, TRAINING

Clock = Callable[[], float]
MAX_PENDING_EVENTS = 4096


class Phases(Protocol):
    phase: str

    def switch(self, phase: str) -> None: ...
    def end_step(self, epoch: int, samples: int) -> None: ...
    def settle(self) -> None: ...


class Timeline:
    """Time on the host. One clock reading ends a phase and starts the next, so none is lost."""

    def __init__(self, record: Record, clock: Clock) -> None:
        self.phase = "setup"
        self._record = record
        self._clock = clock
        self._since = self._origin = clock()
        self._room = MAX_TRAINING_SPANS
        self._in_step = dict.fromkeys(PHASES, 0.0)

    def switch(self, phase: str, at: float | None = None) -> None:
        now = self._clock() if at is None else at
        spent = now - self._since
        self._record.seconds[self.phase] += spent
        self._in_step[self.phase] += spent
        if self._room:
            self._room -= 1
            self._record.spans.append((TRAINING, self.phase, self._since - self._origin, spent))
        self._since, self.phase = now, phase

    def end_step(self, epoch: int, samples: int, at: float | None = None) -> None:
        """Close a step's row. It holds all step phases since the row before, gaps included."""
        self.switch(self.phase, at)
        if self._room:
            self._record.spans.append((TRAINING, STEP_END, self._since - self._origin, 0.0))
        s, self._in_step = self._in_step, dict.fromkeys(PHASES, 0.0)
        self._record.add_step(
            epoch, samples, s["data"], s["forward"], s["backward"], s["optimizer"], s["other"]
        )

    def settle(self) -> None:
        """Book everything up to now."""
        self.switch(self.phase)


class DeviceClock:
    """Puts a stream's events, asked for in their order, on the host's clock."""

    def __init__(self, clock: Clock, record_event: Callable[[], Any]) -> None:
        self._last_event = record_event()
        self._last_event.synchronize()
        self._last_time = clock()

    def time_of(self, event: Any) -> float:
        self._last_time += max(0, self._last_event.elapsed_time(event)) / 1000
        self._last_event = event
        return self._last_time


class DeviceTimeline:
    """Time as a CUDA stream sees it, since the host runs ahead of the work it launches.

    Each switch records an event, and is replayed on the host's timeline once that event has passed.
    A phase in which the device has nothing to do lasts as long as it keeps the device waiting.
    """

    def __init__(self, host: Timeline, clock: Clock, record_event: Callable[[], Any]) -> None:
        self.phase = host.phase
        self._host = host
        self._record_event = record_event
        self._pending: deque[tuple[Any, str, tuple[int, int] | None]] = deque()
        self._device = DeviceClock(clock, record_event)

    def switch(self, phase: str) -> None:
        self.phase = phase
        self._pending.append((self._record_event(), phase, None))
        self._replay(MAX_PENDING_EVENTS)

    def end_step(self, epoch: int, samples: int) -> None:
        self._pending.append((self._record_event(), self.phase, (epoch, samples)))

    def settle(self) -> None:
        """Wait for the device, and book everything up to now."""
        self.switch(self.phase)
        self._replay(0)

    def _replay(self, may_remain: int) -> None:
        while self._pending:
            event, phase, step = self._pending[0]
            if len(self._pending) > may_remain:
                event.synchronize()
            elif not event.query():
                return
            self._pending.popleft()
            if step is None:
                self._host.switch(phase, self._device.time_of(event))
            else:
                self._host.end_step(*step, self._device.time_of(event))
