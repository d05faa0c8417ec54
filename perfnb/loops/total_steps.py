"""Finds how many steps the user's code will make, from a trainer's own totals or from its loops."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from perfnb.loops.expressions import Unknown, is_users
from perfnb.loops.loop_counting import Count, add_frame, is_in_a_loop
from perfnb.loops.progress import Progress
from perfnb.probes import frames
from perfnb.recording.recorder import Recorder

_HUGGING_FACE = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_STOPPING_CALLBACKS = ("EarlyStoppingCallback", "EarlyStopping", "Timer")


@contextmanager
def planning(recorder: Recorder, progress: Progress) -> Iterator[None]:
    """Set the run's planned steps as its second step ends, and withdraw them if it makes more."""
    outside = {frame: frame.f_lineno for frame in frames.outwards(sys._getframe())}
    first: list[tuple[Any, int]] = []

    def plan(done: int) -> float:
        stack = _inside(outside)
        place = [(f.f_code, f.f_lineno) for f in stack if frames.is_users(f.f_code)]
        if done == 1:
            first.extend(place)
            return 2
        recorder.plan(None)
        if done > 2 or place != first:  # an iteration makes steps in several places
            return math.inf
        try:
            total, may_be_fewer = _total(stack, outside, progress)
        except Unknown:
            return math.inf
        if total < done:
            return math.inf
        recorder.plan(total, may_be_fewer)
        return total + 1

    progress.plan = plan
    try:
        yield
    finally:
        outside.clear()


def _inside(outside: dict[FrameType, int]) -> list[FrameType]:
    """Return the frames from the one that opened the block inwards."""
    stack = []
    for frame in frames.outwards(sys._getframe(2)):  # the caller's own would form a cycle
        stack.append(frame)
        if frame in outside:
            break
    return stack[::-1]


def _total(
    stack: list[FrameType], outside: dict[FrameType, int], progress: Progress
) -> tuple[int, bool]:
    count = Count()
    for frame in stack:
        origin = frames.origin(frame.f_code.co_filename)
        if frames.is_users(frame.f_code):
            add_frame(count, frame, outside.get(frame))
        elif origin in (_HUGGING_FACE, *_LIGHTNING):
            if count.loops or progress.marked:  # each fit may have a length of its own
                raise Unknown
            read = _of_hugging_face if origin == _HUGGING_FACE else _of_lightning
            to_come, may_be_fewer = read(frames.locals_of(frame).get("self"))
            return progress.steps - 1 + to_come, may_be_fewer
        elif frame.f_code.co_name == "_maybe_opt_step":  # a GradScaler skips steps that overflow
            count.may_be_fewer = True
        elif not origin.startswith(("torch.", "perfnb.")) and is_in_a_loop(frame):
            raise Unknown
    # With accumulation under a condition that we cannot read, any bound would be far too high.
    if not count.loops or (count.has_unread_condition and progress.early_backward_passes > 1):
        raise Unknown
    return count.total, count.may_be_fewer


def _of_hugging_face(trainer: Any) -> tuple[int, bool]:
    """Return the steps to come, with the current one, and whether there may be fewer."""
    try:
        to_come = trainer.state.max_steps - trainer.state.global_step
        return to_come, _may_stop(trainer.callback_handler.callbacks)
    except AttributeError:  # another version of the library
        raise Unknown from None


def _of_lightning(trainer: Any) -> tuple[int, bool]:
    try:
        names = [type(callback).__name__ for callback in trainer.callbacks]
        is_regular = trainer.lightning_module.automatic_optimization
        if not is_regular or "GradientAccumulationScheduler" in names:
            raise Unknown
        total, is_stream = (
            trainer.estimated_stepping_batches,
            trainer.num_training_batches == math.inf,
        )
        if not 0 < total < math.inf:
            raise Unknown
        may_be_fewer = _may_stop(trainer.callbacks) or (is_stream and trainer.max_epochs != -1)
        return int(total) - trainer.global_step, may_be_fewer
    except AttributeError:
        raise Unknown from None


def _may_stop(callbacks: list[Any]) -> bool:
    return any(
        is_users(kind) or kind.__name__ in _STOPPING_CALLBACKS for kind in map(type, callbacks)
    )
