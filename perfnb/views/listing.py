"""The table of stored runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from rich.cells import cell_len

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


def cells(run: Mapping[Any, Any]) -> dict[str, str]:
    """A row of `perfnb.runs()` as text."""
    return {c: units.MISSING if pd.isna(run[c]) else f(run[c]) for c, f in _FORMATS.items()}


def print_runs(runs: pd.DataFrame) -> None:
    """Padded here: a rich table takes a second to lay out a thousand rows."""
    if runs.empty:
        print("No runs yet; `perfnb train` makes one.")
        return
    rows = [[column.replace("best_val_", "best val ") for column in _FORMATS]]
    rows += [list(cells(run).values()) for run in runs.to_dict("records")]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))
        return cell + gap if at < 4 else gap + cell

    heading, *lines = ("  ".join(padded(*cell) for cell in enumerate(row)) for row in rows)
    console = terminal.console()
    console.out(heading, style="bold")
    console.out("\n".join(lines))
