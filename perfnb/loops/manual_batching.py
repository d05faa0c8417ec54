"""In a loop with no loader, tells the code that makes batches from the rest between two steps."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable

from perfnb.analysis.blame import logger_in
from perfnb.analysis.step_times import MIN_STALL_SECONDS
from perfnb.records.diagnosis import USER, Frame

_BINDS = re.compile(r"for\s.+?\sin\s(?P<source>.*)|[\w\s,.*()\[\]]+?\s*=(?!=)(?P<value>.*)")
_SOUNDS_LIKE_INPUT = re.compile(r"(batch|load|fetch|next)\w*\(", re.IGNORECASE)
_SOUNDS_LIKE_MATH = re.compile(r"(loss|norm|acc|metric)\w*\(", re.IGNORECASE)
_OWN_SAMPLES, _OWN_SECONDS = 3, 0.025
_UNUSUAL = 4

Sampled = list[tuple[int, float]]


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
    return bool(_SOUNDS_LIKE_INPUT.search(code)) and not _SOUNDS_LIKE_MATH.search(code)


class Gaps:
    def __init__(self, frames: Callable[[int], tuple[Frame, ...]]) -> None:
        self.between_steps, self.in_forward = _Kind(self), _Kind(self)
        self._frames = frames
        self._model_call: tuple[Frame, ...] = ()
        self._by_order = False
        self._verdicts: dict[tuple[int, bool], bool] = {}

    def trains_at(self, stack: int, is_forward: bool) -> None:
        """Where the loop calls the model or, failing that, `backward`."""
        self._model_call, self._by_order = self._frames(stack), is_forward
        self._verdicts.clear()

    def is_input(self, stack: int) -> bool:
        return self._verdict(stack, self._by_order)

    def is_named_input(self, stack: int) -> bool:
        return self._verdict(stack, False)

    def _verdict(self, stack: int, by_order: bool) -> bool:
        if (stack, by_order) not in self._verdicts:
            verdict = makes_a_batch(self._frames(stack), self._model_call, by_order)
            self._verdicts[stack, by_order] = verdict
        return self._verdicts[stack, by_order]


class _Kind:
    """Shares a gap out by its own samples or, with too few, by those of all gaps of its kind."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._latest: deque[float] = deque(maxlen=5)
        self._input = self._all = 0.0

    def split(self, samples: Sampled, gap: float) -> tuple[float, Callable[[int], bool]]:
        """The share of the gap that made a batch, and which stacks did."""
        latest, is_input = self._latest, self._gaps.is_input
        is_unusual = (
            gap > MIN_STALL_SECONDS
            and len(latest) >= 3
            and gap > _UNUSUAL * sorted(latest)[len(latest) // 2]
        )
        latest.append(gap)
        if is_unusual:  # what a loop does only now and then is seldom its input
            is_input = self._gaps.is_named_input
        if samples:
            total = sum(seconds for _, seconds in samples)
            part = sum(seconds for stack, seconds in samples if is_input(stack))
            # A lone sample speaks for its gap only if the gap is as long as it stands for.
            is_long = gap >= _OWN_SECONDS and gap >= 0.8 * total
            if is_unusual or is_long or len(samples) >= _OWN_SAMPLES:
                return part / total, is_input
            self._input, self._all = self._input + part, self._all + total
        return (self._input / self._all if self._all and not is_unusual else 0.0), is_input
