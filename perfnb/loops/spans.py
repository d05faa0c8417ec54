"""Records a run's first observed calls as spans, for its trace. The gaps stay blank."""

from __future__ import annotations

import math
from typing import Any

from perfnb.recording.recorder import Recorder
from perfnb.records.spans import MAX_TRAINING_SPANS, STEP_END

_NAMES = {
    "fetch": "data",
    "forward": "forward",
    "evaluation": "evaluation",
    "backward": "backward",
    "zero_grad": "optimizer",
    "end_optimizer": "optimizer",
    "aside": "perfnb",
}
"""Span names, by the reader's method that takes the event."""


class SpanLog:
    def __init__(self, recorder: Recorder) -> None:
        self.room = MAX_TRAINING_SPANS - 1  # one span is the opening of the view
        self._recorder, self._until, self._optimizer_began = recorder, math.inf, 0.0

    def add(self, event: str, began: float, ended: float, argument: Any) -> None:
        if event == "begin_optimizer":
            self._optimizer_began = began
        elif name := (argument if event == "section" else _NAMES.get(event)):
            began = self._optimizer_began if event == "end_optimizer" else began
            self._recorder.add_span(name, began, ended)
            self.room -= 1
            if not self.room:
                self._until = ended

    def step_ended(self, at: float) -> None:
        if at <= self._until:
            self._recorder.add_span(STEP_END, at, at)
