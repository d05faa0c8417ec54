"""Keeps the first observed calls as spans. What lay between two of them stays blank."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from perfnb.records.record import Record
from perfnb.records.spans import MAX_TRAINING_SPANS, OPENING, STEP_END, TRAINING

_NAMES = {
    "fetch": "data",
    "forward": "forward",
    "evaluation": "evaluation",
    "backward": "backward",
    "zero_grad": "optimizer",
    "aside": "perfnb",
}
"""By the reader's method that takes the event."""


class Tracer:
    def __init__(self, record: Record, origin: float, began: float) -> None:
        self.room = MAX_TRAINING_SPANS
        self._spans, self._origin = record.spans, origin
        self._until = math.inf
        self._optimizer_began = began
        self._spans.clear()  # the recorder's own, of opening the view
        self._add(OPENING, origin, began)

    def read(self, entries: Iterable[tuple[Any, ...]]) -> None:
        """A journal's, before its reader has them."""
        for method, began, ended, first, _ in entries:
            if not self.room:
                return
            event = method.__name__
            if event in _NAMES:
                self._add(_NAMES[event], began, ended)
            elif event == "begin_optimizer":
                self._optimizer_began = began
            elif event == "end_optimizer":
                self._add("optimizer", self._optimizer_began, ended)
            elif event == "section":
                self._add(first, began, ended)

    def step_ended(self, at: float) -> None:
        if at <= self._until:
            self._spans.append((TRAINING, STEP_END, at - self._origin, 0.0))

    def _add(self, name: str, began: float, ended: float) -> None:
        self._spans.append((TRAINING, name, began - self._origin, ended - began))
        self.room -= 1
        if not self.room:
            self._until = ended
