"""A comparison for a terminal or a log file."""

from __future__ import annotations

from functools import partial
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from perfnb.analysis.compare import differences
from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.run_groups import Study
from perfnb.analysis.compare.warning_messages import warnings_about
from perfnb.analysis.compare.winner import winner
from perfnb.errors import as_typed_here
from perfnb.records.record import Record
from perfnb.views import terminal, verdicts
from perfnb.views.bench import results
from perfnb.views.compare import tables

WIDTH = 120
_WATERFALLS = 3
_table = partial(terminal.table, overflow="fold")


def _verdict_table(headings: list[str], lines: list[tables.Line]) -> Table:
    rows = []
    for line in lines:
        gain = verdicts.speedup(line.verdict), verdicts.interval(line.verdict)
        word = verdicts.colored(line.verdict.verdict) + ", looks slower" * line.looks_slower
        rows.append([line.label, *line.figures, *gain, word])
    return _table(["", *headings, "speed-up", "95% interval", "verdict"], rows, (0, 5))


def summary(study: Study) -> Group:
    title = Text.assemble((tables.title(study), "bold"), f": {tables.method(study)}")
    parts: list[Any] = [title, "", _verdict_table(*tables.overview(study))]
    if study.is_sweep:
        parts += ["", Text(winner(study).sentence, "bold")]
    if (by_case := tables.cases(study))[1]:
        parts += ["", f"Case by case: {tables.tally(by_case[1])}", _verdict_table(*by_case)]
    names = [group.name for group in study.groups]
    for group, found in differences.waterfalls(study, _WATERFALLS).items():
        by_phase = [*found.phases, found.total]
        for first, changes in (("phase", by_phase), ("module", found.modules)):
            rows = [[name, *tables.change(*times)] for name, *times in changes]
            headings = [f"{first}, per {found.per}", names[0], group.name, "change"]
            parts += ["", _table(headings, rows)] if rows else []
    more = {"best": tables.bests, "whole run": tables.whole_runs, "what differs": tables.settings}
    for heading, cells in more.items():
        if rows := cells(study):
            parts += ["", _table([heading, *names], rows)]
    return Group(*parts)


def _warnings(study: Study) -> list[str]:
    return [f"Warning: {as_typed_here(sentence)}" for sentence in warnings_about(study)]


def as_text(study: Study) -> str:
    return "\n\n".join([terminal.plain_text(summary(study), WIDTH), *_warnings(study)])


def print_summary(comparison: Comparison) -> None:
    source = comparison._source
    if isinstance(source, Record):
        results.print_summary(source, comparison._margin)
        return
    console = terminal.console(width=WIDTH)
    console.print(summary(source))
    for warning in _warnings(source):  # unwrapped, so that a command in it can be copied
        console.print(f"\n{warning}", style="yellow", soft_wrap=True)
