"""In a loop with no loader, tells the code that makes batches from the rest between two steps."""

from __future__ import annotations

import re
from collections.abc import Callable

from perfnb.analysis.sites import logger_in
from perfnb.records.diagnosis import USER, Frame

_BINDS = re.compile(r"for\s.+?\sin\s(?P<source>.*)|[\w\s,.*()\[\]]+?\s*=(?!=)(?P<value>.*)")
_SOUNDS_LIKE_INPUT = re.compile(r"(batch|load|fetch|next)\w*\(", re.IGNORECASE)
_OWN_SAMPLES, _OWN_SECONDS = 3, 0.025


def makes_a_batch(stack: tuple[Frame, ...], model_call: tuple[Frame, ...], by_order: bool) -> bool:
    """Whether it is in a line of the loop that binds a value, above the model's or named so."""
    if logger_in(stack):
        return False
    for depth, (frame, other) in enumerate(zip(stack, model_call, strict=False)):
        if (frame.file, frame.function) != (other.file, other.function):
            # An argument of the line that trains, as in train_step(*get_batch()).
            return depth > 0 and frame.origin == USER and _is_named_so(f"{frame.function}(")
        if frame.line != other.line:
            binds = _BINDS.match(frame.source)
            if binds is None:
                return False
            return _is_named_so(binds["source"] or binds["value"]) or (
                by_order and frame.line < other.line
            )
    return len(stack) > len(model_call) and _is_named_so(f"{stack[len(model_call)].function}(")


def _is_named_so(code: str) -> bool:
    return bool(_SOUNDS_LIKE_INPUT.search(code))


class Gaps:
    """Shares a step's gaps out by its own samples or, with too few, by those of all such steps."""

    def __init__(self, frames: Callable[[int], tuple[Frame, ...]]) -> None:
        self._frames = frames
        self._model_call: tuple[Frame, ...] = ()
        self._by_order = False
        self._verdicts: dict[int, bool] = {}
        self._input = self._all = 0.0

    def trains_at(self, stack: int, is_forward: bool) -> None:
        """Where the loop calls the model or, failing that, `backward`."""
        self._model_call, self._by_order = self._frames(stack), is_forward
        self._verdicts.clear()

    def is_input(self, stack: int) -> bool:
        if stack not in self._verdicts:
            self._verdicts[stack] = makes_a_batch(
                self._frames(stack), self._model_call, self._by_order
            )
        return self._verdicts[stack]

    def input_share(self, samples: list[tuple[int, float]], gap: float) -> float:
        if samples:
            total = sum(seconds for _, seconds in samples)
            part = sum(seconds for stack, seconds in samples if self.is_input(stack))
            # A lone sample speaks for its gap only if the gap is as long as it stands for.
            if len(samples) >= _OWN_SAMPLES or (gap >= _OWN_SECONDS and gap >= 0.8 * total):
                return part / total
            self._input, self._all = self._input + part, self._all + total
        return self._input / self._all if self._all else 0.0
