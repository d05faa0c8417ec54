"""A benchmark's results: a table with a bar for each time, for a notebook or a terminal."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Group
from rich.text import Text

from perfnb.analysis.compare import bench_times
from perfnb.analysis.compare.bench_times import Timed
from perfnb.analysis.compare.verdict import FAILED, MARGIN, Verdict
from perfnb.records.record import Record
from perfnb.views import headlines, layout, markup, terminal, units, verdicts
from perfnb.views.charts import BLUE, GREEN, GREY, PURPLE, RED
from perfnb.views.layout import Cell

WIDTH = 140
_JUDGED = ("cost", "speed-up", "95% interval", "verdict")


@dataclass(frozen=True)
class _Row:
    timed: Timed
    share: float
    """Its time as a share of the case's longest."""
    cells: dict[str, str]


def _subtitle(record: Record) -> str:
    config = record.config
    parts = [headlines.hardware(record), config.get("precision"), f"{config['repeats']} rounds"]
    if config["suite"] == "ingest":
        budget = config["max_bytes"] and f"budget {units.size(config['max_bytes'])}"
        parts[1:] = [config["data"], f"consumer: {config['consumer']}", budget]
    return " · ".join([*filter(None, parts), f"run {record.id}"])


def _legend(record: Record, headings: list[str]) -> str:
    against_torch = record.config["suite"] in bench_times.AGAINST_TORCH
    against = "torch's fastest in that case" if against_torch else "the baseline"
    sentences = {
        "median": "Times are per call, and spread is the interquartile range.",
        "epoch": "Batches of 32 at 224×224. An epoch's time is the median after the first, and "
        "spread is the interquartile range. The wait for the first batch counts from opening the "
        "path in a fresh process, and memory is the most that it took above its imports, workers "
        "and consumer included. The DataLoader has the number of workers that was fastest.",
        "bandwidth": "Bandwidth counts only the inputs and outputs.",
        "speed-up": f"Speed-up is against {against}, round by round.",
        "cost": "Cost is the time over the baseline's, round by round.",
    }
    return " ".join(sentence for heading, sentence in sentences.items() if heading in headings)


def _color(timed: Timed) -> str:
    if timed.name.startswith(("torch.compile", "Ray Data")):
        return PURPLE
    return {"baseline": BLUE, "copy": GREY}.get(timed.role, GREEN)


def _name(timed: Timed) -> str:
    workers = timed.entry.get("workers")
    return timed.name if workers is None else f"{timed.name}, {units.count(workers, 'worker')}"


def _shown(value: float, form: Callable[[float], str]) -> str:
    return "" if math.isnan(value) else form(value)


def _cells(timed: Timed, copy: float, verdict: Verdict, as_cost: bool) -> dict[str, str]:
    median, speed = timed.median, timed.bandwidth
    spread = timed.spread / median if median and timed.entry.get("rounds") != 1 else math.nan
    if as_cost:
        low, high = 1 / verdict.high, 1 / verdict.low if verdict.low else math.inf
        verdict = replace(verdict, speedup=1 / verdict.speedup, low=low, high=high)
    decimals = 3 if as_cost else None
    if ingest := timed.ingest:
        details = {
            "images/s": _shown(ingest["images_per_second"], units.number),
            "first batch": _shown(ingest["first_batch"], units.duration),
            "memory": _shown(ingest["peak_bytes"], units.size),
        }
    else:
        details = {
            "bandwidth": _shown(speed / 1e9, lambda value: f"{units.number(value)} GB/s"),
            "of a copy": _shown(speed / copy, "{:.0%}".format),
            "warm-up": _shown(timed.warm_up, verdicts.time),
        }
    return {
        "epoch" if ingest else "median": _shown(median, verdicts.time),
        "spread": _shown(spread, "{:.0%}".format),
        **details,
        "cost" if as_cost else "speed-up": verdicts.speedup(verdict, decimals),
        "95% interval": verdicts.interval(verdict, decimals),
        "verdict": verdict.verdict,
    }


def _table(record: Record, margin: float) -> tuple[list[str], dict[str, list[_Row]]]:
    """Return the headings of the columns that apply, and the rows under each case's title."""
    cases, table = bench_times.read_cases(record), dict[str, list[_Row]]()
    judged, unjudged = bench_times.by_case(cases, margin), replace(FAILED, verdict="")
    as_cost = record.config["suite"] == "overhead"
    for case, members in cases.items():
        copy = bench_times.copy_bandwidth(members)
        longest = max((t.median for t in members if t.median > 0), default=math.nan)
        alone = len(members) == 1 and not members[0].error
        title = "" if list(cases) == ["call"] else case
        if count := members[0].entry.get("rounds"):
            title += f" · {units.count(count, 'round')}"
        table[title] = []
        for timed in members:
            verdict = unjudged if alone else judged.get(timed, unjudged)
            share = timed.median / longest if timed.median > 0 else 0
            table[title].append(_Row(timed, share, _cells(timed, copy, verdict, as_cost)))
    cells = [row.cells for rows in table.values() for row in rows]
    return [h for h in (cells[0] if cells else ()) if any(row[h] for row in cells)], table


def html(record: Record, margin: float = MARGIN) -> str:
    headings, table = _table(record, margin)
    every = [row for rows in table.values() for row in rows]
    widths = {h: 10 + 6 * max(len(h), *(len(row.cells[h]) for row in every)) for h in headings}
    named = min(190, 10 + 7 * max((len(_name(row.timed)) for row in every), default=0))

    def line(first: str, bar: str, cells: dict[str, str], style: str = "") -> str:
        figures = [Cell(cells[h], widths[h]) for h in headings if h not in _JUDGED]
        judged = [
            Cell(cells[h], widths[h] + 16 * (h == "verdict")) for h in headings if h in _JUDGED
        ]
        return layout.row([Cell(first, named, ""), Cell(bar, 60, "")], figures, judged, style=style)

    state = f"{record.activity}…" if record.activity else record.status
    about = markup.muted(f"{_subtitle(record)} · {record.error or state}")
    parts = [f"<div>{markup.title(record.name)} {about}</div>"]
    if table:
        head = dict(zip(headings, headings, strict=True))
        parts.append(line("", "time", head, f"{markup.MUTED};margin-top:6px"))
    for case, rows in table.items():
        parts.append(
            f'<div style="margin-top:6px;padding-top:4px;border-top:1px solid {markup.RULE}">'
            f"<b>{markup.text(case)}</b></div>"
        )
        for row in rows:
            width = f"{max(row.share, 0.005) if row.share else 0:.1%}"
            bar = f'<div style="height:10px;width:{width};background-color:{_color(row.timed)}">'
            cells = row.cells | {"verdict": verdicts.badge(row.cells["verdict"])}
            name = markup.text(_name(row.timed))
            parts.append(line(name, f"{bar}</div>", cells))
            if row.timed.error:
                parts.append(f'<div style="color:{RED}">{markup.text(row.timed.error)}</div>')
    legend = f'<div style="{markup.MUTED};margin-top:8px">{_legend(record, headings)}</div>'
    return markup.frame("report", *parts, legend)


def summary(record: Record, margin: float = MARGIN) -> Group:
    headings, cases = _table(record, margin)
    state = f": {record.error or record.status} · {_subtitle(record)}"
    parts: list[Any] = [Text.assemble((record.name, "bold"), state)]
    columns = ["", "time", *headings]
    left = [at for at, heading in enumerate(columns) if heading in ("", "time", "verdict")]
    longest = max((len(_name(row.timed)) for rows in cases.values() for row in rows), default=0)
    for case, rows in cases.items():
        lines = []
        for row in rows:
            bar = Text("█" * math.ceil(10 * row.share), _color(row.timed))
            shown: dict[str, Any] = {**row.cells, "verdict": verdicts.colored(row.cells["verdict"])}
            lines.append([_name(row.timed), bar, *(shown[heading] for heading in headings)])
        table = terminal.table(columns, lines, left, no_wrap=True)
        names, bars, *_ = table.columns
        names.min_width, names.overflow, names.no_wrap = min(longest, 34), "fold", False
        bars.width, bars.no_wrap = 10, False
        errors = [Text(f"{r.timed.name}: {r.timed.error}", "red") for r in rows if r.timed.error]
        parts += ["", *([Text(case, "bold")] if case else []), table, *errors]
    return Group(*parts, "", _legend(record, headings))


def bundle(record: Record, margin: float = MARGIN) -> dict[str, str]:
    plain = terminal.plain_text(summary(record, margin), WIDTH)
    return {"text/html": html(record, margin), "text/plain": plain}


def print_summary(record: Record, margin: float = MARGIN) -> None:
    terminal.console(width=WIDTH).print(summary(record, margin))


class BenchmarkView:
    """A listener that redraws only when a case starts, so that it cannot disturb the timing."""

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
