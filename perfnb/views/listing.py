"""The table of stored runs, for a terminal."""

from __future__ import annotations

import pandas as pd
from rich.table import Table

from perfnb.views import terminal, units


def print_runs(runs: pd.DataFrame) -> None:
    if runs.empty:
        print("No runs yet; `perfnb train` makes one.")
        return
    formats = {
        "id": str,
        "name": str,
        "status": str,
        "started": lambda when: f"{when:%Y-%m-%d %H:%M}",
        "steps": "{:,}".format,
        "wall": units.duration,
        "throughput": lambda value: f"{units.number(value)}/s",
        "best_val_accuracy": lambda value: units.metric("accuracy", value),
    }
    table = Table(box=None, pad_edge=False)
    for at, column in enumerate(formats):
        title = column.replace("best_val_", "best val ")
        table.add_column(title, justify="left" if at < 4 else "right", no_wrap=True)
    for row in runs.to_dict("records"):
        table.add_row(
            *(units.MISSING if pd.isna(row[c]) else f(row[c]) for c, f in formats.items())
        )
    terminal.console(width=1000).print(table)  # never cut an id or a name short
