"""How threads beside the training thread, which have no recorder at hand, report to the run."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from perfnb.records.record import Record
from perfnb.records.spans import MAX_OTHER_SPANS


@dataclass
class _Run:
    record: Record
    origin: float
    room: int


_runs: list[_Run] = []


def current_record() -> Record | None:
    """Of the innermost run that is going on in this process."""
    return next((run.record for run in _runs[-1:]), None)


def worked(name: str, began: float, ended: float) -> None:
    """Note what this thread did between two readings of `time.perf_counter`."""
    for run in _runs[-1:]:  # a slice, since the run may end on its own thread at any moment
        if run.room > 0:
            run.room -= 1
            start = max(began, run.origin)  # a thread may be older than the run
            if ended > start:
                thread = threading.current_thread().name
                run.record.spans.append((thread, name, start - run.origin, ended - start))


@contextmanager
def reporting_to(record: Record, origin: float) -> Iterator[None]:
    _runs.append(_Run(record, origin, MAX_OTHER_SPANS))
    try:
        yield
    finally:
        _runs[:] = [run for run in _runs if run.record is not record]
