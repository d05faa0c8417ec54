"""A benchmark's results: a table with a bar for each time, for a notebook or a terminal."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from perfnb.analysis.comparison import Comparison
from perfnb.records.record import Record
from perfnb.views import headlines, markup, terminal, units
from perfnb.views.charts import BLUE, GREEN, GREY, PURPLE

WIDTH = 125
_HEADINGS = ("median", "spread", "bandwidth", "of a copy", "warm-up", "speed-up", "95% interval")
_LEGEND = (
    "Times are per call, and spread is the interquartile range. Bandwidth counts only the inputs "
    "and outputs. Speed-up is against torch's fastest in that case."
)


def _subtitle(record: Record) -> str:
    config = record.config
    parts = (headlines.hardware(record), config["precision"], f"{config['repeats']} rounds")
    return " · ".join([*parts, f"run {record.id}"])


def _color(name: str) -> str:
    if name.startswith("torch.compile"):
        return PURPLE
    return BLUE if name.startswith("torch") else GREY if name == "plain copy" else GREEN


def _interval(low: float, high: float) -> str:
    if not low < high:
        return ""
    return "too noisy" if high > 100 * low else f"{units.number(low)} to {units.number(high)}"


def _cases(record: Record) -> Iterator[tuple[str, list[tuple[str, float, list[str]]]]]:
    """For each case, its rows: the candidate, its time as a share of the longest, and its cells."""
    for case, frame in Comparison(record).cases.groupby("case", sort=False):
        rows = []
        for row in frame.to_dict("records"):
            cells = [
                units.duration(row["median"]),
                f"{row['spread'] / row['median']:.0%}",
                f"{units.number(row['bandwidth'] / 1e9)} GB/s",
                f"{row['of_copy']:.0%}",
                units.duration(row["warm_up"]),
                "" if math.isnan(row["speedup"]) else f"{units.number(row['speedup'])}×",
                _interval(row["low"], row["high"]),
            ]
            rows.append((row["candidate"], row["median"] / frame["median"].max(), cells))
        yield str(case), rows


def html(record: Record) -> str:
    def line(first: str, bar: str, cells: Any) -> str:
        box = '<div style="display:inline-block;vertical-align:middle;white-space:nowrap;width:'
        numbers = "".join(f'{box}9.4%;text-align:right">{cell}</div>' for cell in cells)
        return f'<div>{box}18%">{first}</div>{box}16%">{bar}</div>{numbers}</div>'

    state = f"{record.activity}…" if record.activity else record.status
    parts = [
        f'<div><b style="font-size:16px">{markup.text(record.name)}</b> '
        f'<span style="{markup.MUTED}">'
        f"{markup.text(_subtitle(record))} · {markup.text(record.error or state)}</span></div>",
        f'<div style="{markup.MUTED};margin-top:6px">{line("", "time", _HEADINGS)}</div>',
    ]
    for case, rows in _cases(record):
        parts.append(
            f'<div style="margin-top:6px;padding-top:4px;border-top:1px solid {markup.RULE}">'
            f"<b>{markup.text(case)}</b></div>"
        )
        for name, share, cells in rows:
            style = f"height:10px;width:{max(share, 0.005):.1%};background-color:{_color(name)}"
            bar = f'<div style="{style}"></div>'
            parts.append(line(markup.text(name), bar, cells))
    return markup.frame(
        "report", *parts, f'<div style="{markup.MUTED};margin-top:8px">{_LEGEND}</div>'
    )


def summary(record: Record) -> Group:
    parts: list[Any] = [
        Text.assemble(
            (record.name, "bold"), f": {record.error or record.status} · {_subtitle(record)}"
        )
    ]
    for case, rows in _cases(record):
        table = Table("", "time", box=None, pad_edge=False, header_style="dim")
        for heading in _HEADINGS:
            table.add_column(heading, justify="right", no_wrap=True)
        for name, share, cells in rows:
            table.add_row(f"{name:<28}", Text("█" * math.ceil(10 * share), _color(name)), *cells)
        parts += ["", Text(case, "bold"), table]
    return Group(*parts, "", _LEGEND)


def bundle(record: Record) -> dict[str, str]:
    return {"text/html": html(record), "text/plain": terminal.plain_text(summary(record), WIDTH)}


def print_summary(record: Record) -> None:
    terminal.console(width=WIDTH).print(summary(record))


class BenchmarkView:
    """A listener that shows each case as it starts, and so never draws between timed rounds."""

    interval = math.inf

    def __init__(self, in_notebook: bool) -> None:
        self._handle: Any = None
        if in_notebook:
            from IPython.display import display

            self._handle = display({"text/plain": "Starting…"}, raw=True, display_id=True)

    def update(self, record: Record) -> None:
        if self._handle is not None:
            self._handle.update(bundle(record), raw=True)
        elif record.activity:
            terminal.console(sys.stderr).print(f"{record.activity}…")

    def close(self, record: Record) -> None:
        if self._handle is not None:
            self.update(record)
        else:
            print_summary(record)
