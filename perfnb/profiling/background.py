"""How threads beside the training thread, which have no recorder at hand, report to the run."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from perfnb.records.record import Record

MAX_SPANS = 20_000

_runs: list[tuple[Record, float]] = []


def current_record() -> Record | None:
    """Of the innermost run that is going on in this process."""
    return next((record for record, _ in _runs[-1:]), None)


def worked(name: str, began: float, ended: float) -> None:
    """Note what this thread did between two readings of `time.perf_counter`."""
    for record, origin in _runs[-1:]:
        if len(record.spans) < MAX_SPANS:
            thread = threading.current_thread().name
            record.spans.append((thread, name, began - origin, ended - began))


@contextmanager
def reporting_to(record: Record, origin: float) -> Iterator[None]:
    _runs.append((record, origin))
    try:
        yield
    finally:
        _runs[:] = [run for run in _runs if run[0] is not record]
