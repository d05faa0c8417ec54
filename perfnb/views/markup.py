"""HTML that several views share.

Styles are inline, because an untrusted notebook strips style sheets. Text inherits the page's
colour, so that it suits any theme. Pass all of the user's text through `text`, which escapes it.
"""

from __future__ import annotations

import html
import re

from perfnb.analysis import progress
from perfnb.records.record import Record
from perfnb.views import headlines, lanes, layout, scripts, units
from perfnb.views.charts import BLUE, GREEN, GREY, ORANGE, PHASE_COLORS, RED, Chart, Series
from perfnb.views.layout import Cell

MUTED = f"color:{GREY}"
RULE, TINT = "rgba(133,139,148,0.3)", "rgba(133,139,148,0.12)"
MONO = "font-family:ui-monospace,monospace;font-size:11.5px"
_STATUS_COLORS = {"running": BLUE, "finished": GREEN, "interrupted": ORANGE}


def text(value: object) -> str:
    # Notebooks typeset $...$ and \(...\) as maths, unless an element splits them.
    return html.escape(str(value)).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def frame(kind: str, *parts: str) -> str:
    """Render a whole view. One with code in it carries the script for its buttons."""
    body, mark = "".join(parts), ""
    if "<span data-buttons" in body:
        body, mark = f"{body}<script>{scripts.source('code.js')}</script>", " data-has-code"
    return (
        f'<div class="perfnb-{kind} tex2jax_ignore mathjax_ignore"{mark} style="max-width:1080px;'
        f"padding:12px 14px;border:1px solid {RULE};border-radius:8px;font-family:system-ui,"
        f'sans-serif;font-size:12px;line-height:1.4;text-align:left;overflow-wrap:break-word">'
        f"{body}</div>"
    )


def code(source: str, cell: str = "") -> str:
    """Render code to paste. With `cell`, it also offers to put that below."""
    lines = (
        f'<span style="opacity:0.7">{text(line)}</span>' if re.match(r"# \S", line) else text(line)
        for line in source.strip().split("\n")
    )
    body = "\n".join(lines)
    offer = f' data-cell="{html.escape(cell)}"' * bool(cell)
    return (
        f'<div data-code{offer} style="margin-top:4px;padding:6px 8px;border-radius:4px;'
        f'background-color:{TINT};overflow:hidden"><span data-buttons style="float:right"></span>'
        f'<div data-text style="{MONO};white-space:pre-wrap">{body}</div></div>'
    )


def worded(sentence: str) -> str:
    """Render a message whose names and commands are in backticks."""

    def marked(found: re.Match[str]) -> str:
        if not re.match(r"%{0,2}perfnb ", found[1]):
            return f'<b style="{MONO}">{found[1]}</b>'
        shown = f'<span data-text style="{MONO};padding:1px 4px;background-color:{RULE}">'
        return f"<span data-code>{shown}{found[1]}</span><span data-buttons></span></span>"

    return re.sub("`([^`]+)`", marked, text(sentence))


def page_head(name: str, is_export: bool = False) -> str:
    generator = '<meta name="generator" content="perfnb">' * is_export
    icon = '<link rel="icon" href="data:,">' * is_export
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{generator}<meta name="viewport" '
        f'content="width=device-width"><meta name="color-scheme" content="light dark">{icon}'
        f'<title>{html.escape(name)}</title><body style="max-width:1110px;margin:24px auto">'
    )


def muted(value: object) -> str:
    return f'<span style="{MUTED}">{text(value)}</span>'


def title(name: str) -> str:
    return f'<b style="font-size:16px;margin-right:8px">{text(name)}</b>'


def captioned(topic: str, caption: str) -> str:
    return (
        f'<div><b style="margin-right:5px">{text(topic)}</b> '
        f'<span style="{MUTED}">{worded(caption)}</span></div>'
    )


def dot(color: str) -> str:
    return f'<span style="color:{color}">●</span>'


def progress_bar(done: float | None, color: str = BLUE) -> str:
    style = f"height:5px;background-color:{color}"
    filled = "" if done is None else f'<div style="width:{done:.1%};{style}"></div>'
    return f'<div style="height:5px;margin:10px 0 4px;background-color:{RULE}">{filled}</div>'


def summary(record: Record, tiles: list[headlines.Tile]) -> str:
    """Render everything above a run's charts."""
    stop_button = 70 * (record.status == "running")
    shown = "".join(_tile(tile, min(7, max(5, len(tiles)))) for tile in tiles)
    color, error = _STATUS_COLORS.get(record.status, RED), record.error or ""
    error = error and f'<div style="color:{RED};margin-top:4px">{text(error)}</div>'
    return (
        f'<div style="margin-right:{stop_button}px">{title(record.name)} '
        f'<span class="perfnb-status" style="margin-right:8px;padding:1px 8px;border-radius:9px;'
        f'border:1px solid {color};color:{color}">{text(record.status)}</span> '
        f"{muted(headlines.subtitle(record))}</div>"
        f"{progress_bar(progress.fraction_done(record), color)}"
        f"<div>{text(headlines.position(record))}</div>{error}"
        f'<div style="margin:10px 0 4px">{shown}</div>'
    )


def _tile(tile: headlines.Tile, count: int) -> str:
    return (
        f'<div style="{layout.column(count, 127)};padding-right:6px;margin-bottom:6px">'
        f'<div style="{MUTED}">{text(tile.label)}</div>'
        f'<div style="font-size:20px;font-weight:600">{text(tile.value)}</div>'
        f'<div style="{MUTED}">{text(tile.detail)}&nbsp;</div></div>'
    )


def key(color: str, label: str) -> str:
    return f'<span style="white-space:nowrap;margin-right:7px">{dot(color)} {text(label)}</span> '


def legend(chart: Chart, series: Series) -> str:
    """Name the marks that have points."""
    marks = chart.marks[::-1] if chart.marks[0].kind == "area" else chart.marks
    drawn = [mark for mark in marks if len(series[mark.key][0])]
    keys = "".join(key(mark.color, mark.label) for mark in drawn if mark.label)
    return f"{keys}&nbsp;" if drawn else "nothing recorded so far"


def panel(chart: Chart, body: str, keys: str = "&nbsp;") -> str:
    return (
        f'<div style="{layout.column(3, 310)};padding-right:6px;margin-bottom:8px">'
        f'{captioned(chart.title, "by step")}<div data-part="legend {chart.key}" '
        f'style="{MUTED};font-size:11px">{keys}</div>{body}</div>'
    )


def details(record: Record) -> str:
    """Render everything below a run's charts: where the time went, and what perfnb chose."""
    spent = {phase: s for phase, s in record.seconds.items() if s > 0}
    phases = bar(spent, PHASE_COLORS)
    keys = "".join(key(PHASE_COLORS[p], f"{p} {units.duration(s)}") for p, s in spent.items())
    notes = "".join(captioned(*note) for note in headlines.notes(record))
    whose = "the host's" if record.kind == "trace" and record.gpu_figures() else "the"
    return (
        f"<div><b>Where {whose} time went</b></div>"
        f'<div style="height:12px;margin:4px 0">{phases}</div>'
        f'<div style="font-size:11px;margin-bottom:8px">{keys}</div>'
        f"{''.join(map(_lanes, lanes.of(record)))}{notes}"
    )


def _lanes(group: lanes.Lanes) -> str:
    longest = max(sum(lane.seconds.values()) for lane in group.lanes) if group.to_scale else 0
    rows = "".join(
        layout.row(
            [
                Cell(text(lane.label), 56, ""),
                Cell(bar(lane.seconds, group.colors, longest), 380, "height:12px"),
            ],
            [Cell(text(lane.remark), 290, f"{MUTED};text-align:right")],
        )
        for lane in group.lanes
    )
    return (
        f"{captioned(group.title, group.about)}"
        f'<div style="margin:2px 0">{rows}</div><div style="font-size:11px;margin-bottom:8px">'
        f"{''.join(key(group.colors[kind], kind) for kind in group.kinds)}</div>"
    )


def bar(seconds: dict[str, float], colors: dict[str, str], full: float = 0) -> str:
    full = full or sum(seconds.values())
    return "".join(
        f'<div style="float:left;height:12px;width:{99.95 * part / full:.3f}%;'
        f'background-color:{colors[kind]}"></div>'
        for kind, part in seconds.items()
        if part
    )
