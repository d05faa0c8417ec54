"""The sections of a comparison as HTML that needs no script."""

from __future__ import annotations

import html
import itertools
from collections.abc import Mapping, Sequence

from perfnb.analysis.compare import differences
from perfnb.analysis.compare.module_times import Change
from perfnb.analysis.compare.run_groups import Group, Study
from perfnb.analysis.compare.warning_messages import warnings_about
from perfnb.analysis.compare.winner import winner
from perfnb.errors import as_typed_here
from perfnb.views import layout, units, verdicts
from perfnb.views.charts import GREEN, ORANGE, RED
from perfnb.views.compare import tables
from perfnb.views.compare.tables import Line
from perfnb.views.layout import Cell
from perfnb.views.markup import MUTED, RULE, dot, muted, text, title, worded

Colors = Mapping[Group, str]
_SLOW, _DOUBT = "background-color:rgba(224,86,91,0.14)", "background-color:rgba(238,138,43,0.16)"
_LEFT = "text-align:left"
_WATERFALLS, _LONG_PATH = 6, 36


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], columns: Sequence[str]) -> str:
    """Render HTML cells with a style for each column, overriding the notebook's CSS."""

    def row(cells: Sequence[str], tag: str = "td", style: str = "") -> str:
        common = f"padding:3px 6px;border-bottom:1px solid {RULE};max-width:none;{style}"
        made = (
            f'<{tag} style="{common};{column}">{cell}</{tag}>'
            for cell, column in zip(cells, columns, strict=True)
        )
        return f'<tr style="background-color:transparent">{"".join(made)}</tr>'

    return (
        '<div style="overflow:auto"><table style="width:100%;margin:0;border-collapse:collapse;'
        f'table-layout:auto;font-size:12px"><tbody>'
        f"{row(headings, 'th', f'{MUTED};font-weight:normal')}{''.join(map(row, rows))}"
        "</tbody></table></div>"
    )


def _right(width: str = "auto") -> str:
    return f"text-align:right;white-space:nowrap;width:{width}"


def heading(topic: str, detail: str = "") -> str:
    bold = f'<b style="font-size:13px">{text(topic)}</b>'
    return f'<div style="margin:16px 0 2px">{bold} {muted(detail)}</div>'


def named(group: Group, colors: Colors) -> str:
    return f"{dot(colors[group])}&nbsp;{text(group.name)}"


def halves(*parts: str) -> str:
    shown = list(filter(None, parts))
    box = f'<div style="{layout.column(min(2, len(shown) or 1), 370)};padding-right:14px">'
    return "".join(f"{box}{part}</div>" for part in shown)


def _verdict_table(headings: list[str], lines: list[Line], margin: float, colors: Colors) -> str:
    """Label each line with its group's colour. Without `colors`, tint the slow lines instead."""
    reach = verdicts.reach([line.verdict for line in lines])
    badge = 28 + 7 * max(len(line.verdict.verdict) for line in lines)

    def row(cells: list[str], style: str) -> str:
        label, first, second, speedup, interval, whisker, verdict = cells
        return layout.row(
            [Cell(label, 130, ""), Cell(first, 52), Cell(second, 118)],
            [Cell(speedup, 66), Cell(interval, 100), Cell(verdict, badge, "text-align:right")],
            [Cell(f'<div style="margin-left:14px">{whisker}</div>', 140, "")],
            style=f"clear:both;padding:3px 6px;border-bottom:1px solid {RULE};{style}",
        )

    axis = '<span style="float:left">◂&nbsp;slower</span>'
    axis += '<span style="float:right">faster&nbsp;▸</span>'
    rows = [row(["", *headings, "speed-up", "95% interval", axis, "verdict"], MUTED)]
    for line in lines:
        label, verdict = named(line.group, colors) if colors else text(line.label), line.verdict
        gain = f"<b>{verdicts.speedup(verdict)}</b>", verdicts.interval(verdict)
        drawn = verdicts.whisker(verdict, reach, margin), verdicts.badge(verdict.verdict)
        fill = _SLOW if verdict.word in ("slower", "failed") else _DOUBT * line.looks_slower
        rows.append(row([label, *line.figures, *gain, *drawn], "" if colors else fill))
    return "".join(rows)


def _caution(sentence: str, in_notebook: bool) -> str:
    shown = worded(as_typed_here(sentence) if in_notebook else sentence)
    return (
        f'<div class="perfnb-warning" style="margin-top:6px;padding:3px 8px;border-left:3px solid '
        f'{ORANGE};background-color:rgba(238,138,43,0.1)">{shown}</div>'
    )


def top(study: Study, colors: Colors, in_notebook: bool) -> str:
    """Render the verdicts, the warnings and, for benchmarks, each case."""
    parts = [
        '<div style="display:inline-block;max-width:100%;margin-bottom:6px">'
        f"{title(tables.title(study))}"
        f'<div style="{MUTED}">{text(tables.method(study))}</div></div>',
        _verdict_table(*tables.overview(study), study.margin, colors),
    ]
    if study.is_sweep:
        parts.append(f'<div style="margin-top:8px"><b>{text(winner(study).sentence)}</b></div>')
    parts += [_caution(sentence, in_notebook) for sentence in warnings_about(study)]
    headings, lines = tables.cases(study)
    if lines:
        parts.append(heading("Case by case", tables.tally(lines)))
        parts.append(_verdict_table(headings, lines, study.margin, colors={}))
    return "".join(parts)


def _steps(changes: list[Change], first: str, headings: list[str], total: Change | None) -> str:
    """Each bar starts where the one above it ended, so the last ends at the whole difference."""
    ends = [0.0, *itertools.accumulate(after - before for _, before, after in changes)]
    low, width = min(ends), (max(ends) - min(ends)) or 1

    def row(label: str, before: float, after: float, start: float, end: float) -> list[str]:
        left, length = (min(start, end) - low) / width, max(abs(end - start) / width, 0.006)
        bar = (
            f'<div style="height:11px;margin-left:{0.99 * left:.2%};width:{0.99 * length:.2%};'
            f'background-color:{RED if end > start else GREEN}"></div>'
        )
        owner, name = units.split_path(label)
        shown = f"…{name}" if len(label) > _LONG_PATH and owner else label
        named = f'<span title="{html.escape(label)}">{text(shown)}</span>'
        return [named, *tables.change(before, after), bar]

    rows = [row(*change, *ends[at : at + 2]) for at, change in enumerate(changes)]
    if total:
        rows.append([f"<b>{cell}</b>" for cell in row(*total, 0, ends[-1])])
    columns = [_LEFT, *[_right("14%")] * 3, f"{_LEFT};width:22%"]
    return table([first, *headings, "change", ""], rows, columns)


def waterfalls(study: Study, colors: Colors) -> str:
    found, parts = differences.waterfalls(study, _WATERFALLS), []
    for group, fall in found.items():
        dots = [dot(colors[side]) for side in (study.baseline, group)]
        start = f'<div style="margin-top:8px">{named(group, colors)} '
        by_phase = _steps(fall.phases, "phase", dots, fall.total)
        parts.append(f"{start}{muted(study.verdicts[group.name].verdict)}</div>{by_phase}")
        if fall.modules:
            by_module = _steps(fall.modules, "module", dots, None)
            parts.append(f"{start}{muted('from a few sampled steps')}</div>{by_module}")
    if not parts:
        return ""
    detail = f"time per {next(iter(found.values())).per}, against {study.baseline.name}"
    if len(found) == _WATERFALLS < len(study.others):
        detail += f"; the {len(found)} largest differences"
    return heading("Where the difference comes from", detail) + halves(*parts)


def details(study: Study, colors: Colors) -> str:
    """Render the sections that do not depend on the choice of baseline."""
    names, parts = [named(group, colors) for group in study.groups], []
    several = any(len(group.counted) > 1 for group in study.groups)
    for topic, detail, rows in (
        ("Best values", "median of the runs, and range" * several, tables.bests(study)),
        ("Step time", "after warm-up", tables.step_times(study)),
        ("Whole run", "median of the runs" * several, tables.whole_runs(study)),
        ("What differs", "in settings and environment", tables.settings(study)),
    ):
        if rows:
            cells = [[text(cell) for cell in row] for row in rows]
            columns = [_LEFT, *["text-align:right"] * len(names)]
            parts.append(heading(topic, detail) + table(["", *names], cells, columns))
        elif topic == "What differs" and study.others:
            parts.append(heading(topic, "nothing in the recorded settings or environment"))
    return halves(*parts) if len(names) <= 2 and parts[1:] else "".join(parts)
