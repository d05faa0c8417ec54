"""The table of stored runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from perfnb.records import store
from perfnb.views import terminal, units

_FORMATS: dict[str, Callable[[Any], str]] = {
    "id": str,
    "name": str,
    "status": str,
    "started": lambda when: f"{when:%Y-%m-%d %H:%M}",
    "steps": "{:,}".format,
    "wall": units.duration,
    "throughput": lambda value: f"{units.number(value)}/s",
    "best_val_accuracy": lambda value: units.metric("accuracy", value),
}


def cell(column: str, value: Any) -> str:
    return units.MISSING if value is None or value != value else _FORMATS.get(column, str)(value)


def cells(run: Mapping[Any, Any]) -> dict[str, str]:
    """A run's summary as text."""
    return {column: cell(column, run[column]) for column in _FORMATS}


def print_store() -> None:
    """Print the stored runs without pandas, whose import takes longer than reading 1,000 runs."""
    headers, problems = store.scan()
    if headers:
        _print([store.summary(header) for header in headers])
    else:
        print("No runs yet; `perfnb train` makes one.")
    for problem in problems.values():
        print(f"perfnb: {problem}", file=sys.stderr)


def _print(runs: Sequence[Mapping[Any, Any]]) -> None:
    """Pad the cells by hand, because a rich table takes a second to lay out 1,000 rows."""
    rows = [[column.replace("best_val_", "best val ") for column in _FORMATS]]
    rows += [list(cells(run).values()) for run in runs]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))
        return cell + gap if at < 4 else gap + cell

    heading, *lines = ("  ".join(padded(*cell) for cell in enumerate(row)) for row in rows)
    console = terminal.console()
    console.out(heading, style="bold")
    console.out("\n".join(lines))
