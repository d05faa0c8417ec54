"""List, open, show and delete stored runs."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import pandas as pd

from perfnb.api import screen
from perfnb.errors import as_typed_here
from perfnb.records import format, store
from perfnb.records.run import Run
from perfnb.views import listing

_COLUMNS = "id name status started model data steps wall throughput best_val_accuracy".split()


class _Runs(pd.DataFrame):
    """Shows its figures with units, and no row numbers, which users would mistake for run ids."""

    @property
    def _constructor(self) -> type[_Runs]:
        return _Runs

    def _shown(self) -> Any:
        table = pd.DataFrame(self).copy()
        # A table that the user has reshaped or aggregated may hold other units.
        is_listing = list(table.columns) == _COLUMNS and table["started"].dtype.kind == "M"
        for column in _COLUMNS[4:] if is_listing else ():
            table[column] = table[column].map(partial(listing.cell, column))
        is_numbered = table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
        return table.set_axis([""] * len(table)) if is_numbered else table

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> Any:
        html = self._shown()._repr_html_()
        return html and f'<div style="white-space:nowrap">{html}</div>'


def runs() -> pd.DataFrame:
    """The stored runs, newest first. A folder that does not open is named in a warning."""
    headers, problems = store.scan()
    for problem in problems.values():
        warnings.warn(as_typed_here(str(problem)), stacklevel=2)
    rows = [store.summary(header) for header in headers]
    return _Runs(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[-3:], float))


def load(ref: str | Run) -> Run:
    """Open a run by its id or 4 or more characters of it, its name (the newest) or `"last"`."""
    return screen.as_result(Run(format.read_record(store.find(_text(ref)))), shown=False)


def show(ref: str | Run = "last") -> Run:
    """Display a run's report, and return the run."""
    run = ref if isinstance(ref, Run) else load(ref)
    screen.show(run)
    return screen.as_result(run, shown=True)


def delete(ref: str | Run) -> str:
    """Remove one run from the store, say what is left, and return the run's id.

    A name means its newest run. Files that perfnb did not write stay where they are.
    """
    index = store.Index()
    folder = index.find(_text(ref))
    store.remove(folder)
    print(_deleted(folder.name, index.headers))
    if folder.exists():
        print(f"{folder} is kept, since it holds files that perfnb did not write.")
    return folder.name


def _deleted(run_id: str, headers: list[dict[str, Any]]) -> str:
    header = next((header for header in headers if header["id"] == run_id), None)
    if header is None:
        return f"Deleted run {run_id}, which could not be opened."
    left = [h["id"] for h in headers if h["name"] == header["name"] and h is not header]
    remains = "No run of that name remains."
    if left:
        runs, remain = ("run", "remains") if len(left) == 1 else ("runs", "remain")
        remains = f"{len(left):,} {runs} of that name {remain}; the newest is {left[0]}."
    started = f"{header['started']:%Y-%m-%d %H:%M}"
    return f"Deleted run {run_id} ({header['name']!r}, started {started}). {remains}"


def _text(ref: str | Run) -> str:
    return getattr(ref, "id", ref)  # type: ignore[arg-type]
