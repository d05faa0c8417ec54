"""Events wait here until they are read in bulk, which costs a short step far less."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from perfnb.loops.reader import Reader
from perfnb.loops.spans import Tracer
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.recording.timeline import MAX_PENDING_EVENTS, Clock, DeviceClock

IDLE = "other"
_WIDTH = 5


class Journal:
    """Stands in for the recorder's timeline. `phase` says what the thread is inside, if anything.

    An entry is five values: a method of the reader, and its arguments. The first two are stamps, or
    None where the time does not matter. The list is flat, so the collector has nothing to walk.
    """

    def __init__(self, reader: Reader, clock: Clock, tracer: Tracer | None = None) -> None:
        self.phase = IDLE
        self.stamp: Callable[[], Any] = clock
        self.on_device = False
        self._entries: list[Any] = []
        self.add = self._entries.extend
        self._reader, self._clock, self._tracer = reader, clock, tracer
        self._device: DeviceClock | None = None
        self._aside_since: Any = None

    def follow_device(self, record_event: Callable[[], Any]) -> None:
        """From here on, stamps are events on a stream."""
        self._device = DeviceClock(self._clock, record_event)
        self.stamp, self.on_device = record_event, True

    def switch(self, phase: str) -> None:
        """The recorder switches only to `perfnb` and back."""
        if phase == "perfnb" and self.phase == IDLE:
            self._aside_since, self.phase = self.stamp(), phase
            self._read(MAX_PENDING_EVENTS)
        elif phase == IDLE and self.phase == "perfnb":
            self.add((self._reader.aside, self._aside_since, self.stamp(), None, None))
            self.phase = phase

    def end_step(self, epoch: int, samples: int | None) -> None:
        now = self.stamp()
        self.add((self._reader.mark, now, now, samples, None))

    def settle(self) -> None:
        now = self.stamp()
        self.add((self._reader.finish, now, now, None, None))
        self._read(0)

    def _read(self, may_remain: int) -> None:
        with interrupts_deferred():
            if self._device is None:
                entries = self._entries[:]  # a signal handler may add more meanwhile
            else:
                entries = self._passed(self._device, may_remain)
            del self._entries[: len(entries)]
            if self._tracer is not None and self._tracer.room:
                self._tracer.read(zip(*[iter(entries)] * _WIDTH, strict=True))
            for method, began, ended, first, second in zip(*[iter(entries)] * _WIDTH, strict=True):
                method(began, ended, first, second)
            self._reader.publish()

    def _passed(self, device: DeviceClock, may_remain: int) -> list[Any]:
        """The entries whose events the stream has passed, with times for stamps."""
        entries = self._entries[:]
        for at in range(0, len(entries), _WIDTH):
            ended = entries[at + 2]
            if ended is None or isinstance(ended, float):
                continue
            if len(entries) - at > may_remain * _WIDTH:
                ended.synchronize()
            elif not ended.query():
                return entries[:at]
            for place in (at + 1, at + 2):
                if not isinstance(entries[place], float):
                    entries[place] = device.time_of(entries[place])
        return entries
