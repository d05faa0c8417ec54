"""`perfnb.log`, `section` and `mark_step`: the calls that a user can put in a loop."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from perfnb.errors import PerfnbError, whole_number

MAX_SECTIONS = 1000

_handlers: ContextVar[dict[str, Any]] = ContextVar("perfnb_handlers")


@contextmanager
def handled_by(**handlers: Any) -> Iterator[None]:
    """Within the block, send the user's calls to these handlers. The others stay as they are.

    They are `log(name, value)`, `step(samples)`, the context manager `section(name)`, and the
    `record` that keeps the sections' times.
    """
    before = _handlers.get({})
    try:
        _handlers.set(before | handlers)
        yield
    finally:
        _handlers.set(before)  # not `reset`, since a generator's block may end in another context


def log(**metrics: Any) -> None:
    """Record numbers or one-element tensors for the current batch. Does nothing outside a run.

    They are averaged like the loss. During validation their names get the prefix `val/`.
    """
    if (add := _handlers.get({}).get("log")) is None:
        return
    for name, value in metrics.items():
        if isinstance(value, numbers.Real):
            add(name, float(value))
        elif hasattr(value, "shape") and math.prod(value.shape) == 1:
            is_tensor = hasattr(value, "detach")
            add(name, value.detach().reshape(()) if is_tensor else float(value.item()))
        else:
            raise PerfnbError(
                f"The metric {name!r} is a {type(value).__name__}; log one number, such as a mean."
            )


@contextmanager
def section(name: str) -> Iterator[None]:
    """Time a block, or a function that this decorates, into `run.sections`.

    Under `profile`, the names `data` and `validation` also book it under that phase. Does nothing
    outside a run.
    """
    if not isinstance(name, str):
        raise PerfnbError(f"A section's name is {name!r:.40}; give text, as in section('data').")
    handlers = _handlers.get({})
    if "record" not in handlers:
        yield
        return
    sections = handlers["record"].sections
    if name not in sections and len(sections) >= MAX_SECTIONS:
        name = "(other sections)"
    totals, began = sections.setdefault(name, [0.0, 0]), time.perf_counter()
    try:
        with handlers.get("section", nullcontext)(name):
            yield
    finally:
        totals[0] += time.perf_counter() - began
        totals[1] += 1


def mark_step(samples: int | None = None) -> None:
    """Under `profile`, end a step here, and from now on nowhere else. Does nothing otherwise.

    `samples` replaces the count that was observed.
    """
    if (step := _handlers.get({}).get("step")) is not None:
        step(None if samples is None else whole_number("samples", samples, 0))
