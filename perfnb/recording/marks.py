"""`perfnb.section` and `perfnb.mark_step`: what the user can tell a run that it cannot see."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from perfnb.errors import PerfnbError, whole_number
from perfnb.records.record import Record

MAX_SECTIONS = 1000


@dataclass(frozen=True)
class Marks:
    record: Record
    section: Callable[[str], AbstractContextManager[None]] = lambda name: nullcontext()
    step: Callable[[int | None], None] = lambda samples: None


_current: ContextVar[Marks | None] = ContextVar("perfnb_marks", default=None)


@contextmanager
def section(name: str) -> Iterator[None]:
    """Time a block, or a function that this decorates, into `run.sections`.

    Under `profile`, the names `data` and `validation` also book it under that phase. Does nothing
    outside a run.
    """
    if not isinstance(name, str):
        raise PerfnbError(f"A section's name is {name!r:.40}; give text, as in section('data').")
    marks = _current.get()
    if marks is None:
        yield
        return
    sections = marks.record.sections
    if name not in sections and len(sections) >= MAX_SECTIONS:
        name = "(other sections)"
    totals, began = sections.setdefault(name, [0.0, 0]), time.perf_counter()
    try:
        with marks.section(name):
            yield
    finally:
        totals[0] += time.perf_counter() - began
        totals[1] += 1


def mark_step(samples: int | None = None) -> None:
    """Under `profile`, end a step here, and from now on nowhere else. Does nothing otherwise.

    `samples` replaces the count that was observed.
    """
    if (marks := _current.get()) is not None:
        marks.step(None if samples is None else whole_number("samples", samples, 0))


@contextmanager
def listening(marks: Marks) -> Iterator[None]:
    token = _current.set(marks)
    try:
        yield
    finally:
        _current.reset(token)
