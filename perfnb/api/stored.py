"""List, open, show and delete stored runs."""

from __future__ import annotations

import warnings

import pandas as pd

from perfnb.api import screen
from perfnb.records import format, store
from perfnb.records.run import Run

_COLUMNS = (
    "id",
    "name",
    "status",
    "started",
    "model",
    "data",
    "steps",
    "wall",
    "throughput",
    "best_val_accuracy",
)


def runs() -> pd.DataFrame:
    """The stored runs, newest first. A folder that does not open is named in a warning."""
    headers, problems = store.scan()
    for problem in problems.values():
        warnings.warn(str(problem), stacklevel=2)
    rows = [store.summary(header) for header in headers]
    return pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[-3:], float))


def load(ref: str | Run) -> Run:
    """Open a run by its id, a unique prefix of that, its name (the newest of it) or `"last"`."""
    return screen.as_result(Run(format.read_record(store.find(_text(ref)))), shown=False)


def show(ref: str | Run = "last") -> Run:
    """Display a run's report, and return the run."""
    run = ref if isinstance(ref, Run) else load(ref)
    screen.show(run._record)
    return screen.as_result(run, shown=True)


def delete(ref: str | Run) -> str:
    """Remove one run from the store, and return its id."""
    folder = store.find(_text(ref))
    store.remove(folder)
    return folder.name


def _text(ref: str | Run) -> str:
    return getattr(ref, "id", ref)  # type: ignore[arg-type]
