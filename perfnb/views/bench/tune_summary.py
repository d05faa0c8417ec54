"""What `tune` found: the gain, what each change gave, and code to paste."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group
from rich.table import Table
from rich.text import Text

from perfnb.analysis.compare.tune_result import BASELINE, TUNED, Tuning
from perfnb.analysis.compare.verdict import CLEAR_GAIN, HOPELESS
from perfnb.views import headlines, markup, terminal, units
from perfnb.views.charts import GREEN, GREY, ORANGE, RED

_PASTE = "Paste above your loop"
_LEGEND = "Each change is set against the best set-up before it; the total comes from fresh trials."
_COLORS = {"faster": GREEN, "slower": RED, "failed": RED, "rejected": ORANGE}
_HEADINGS = ("speed-up", "95% interval", "rounds", "verdict")
_WIDTH = 100
_NOISY = "too noisy"
_UNTRIED = ("untested", 0)


@dataclass(frozen=True)
class _Row:
    name: str
    speedup: float
    cells: tuple[str, str, str, str]
    """The speed-up, its interval, the rounds and the verdict."""
    note: str
    color: str


def _times(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}×"


def _interval(low: float, high: float) -> str:
    if not low <= high:
        return ""
    return _NOISY if high > 20 * low else f"{low:.2f} to {high:.2f}"


def _sections(result: Tuning) -> Iterator[tuple[str, list[_Row]]]:
    sections: dict[str, list[_Row]] = {"Helped": [], "Left out": [], "Not tried": []}
    for name, row in result.table.iterrows():
        tried = row.runs > 0 or row.verdict == "failed"
        verdict = row.verdict if tried else ""
        cells = _times(row.speedup), _interval(row.low, row.high), str(row.runs or ""), verdict
        helped = result._holds and result._outcome.attempts[str(name)].helped
        color = GREEN if helped else _COLORS.get(row.verdict, GREY)
        section = "Helped" if helped else "Left out" if tried else "Not tried"
        sections[section].append(_Row(str(name), row.speedup, cells, row.note, color))
    return ((title, rows) for title, rows in sections.items() if rows)


def _headline(result: Tuning) -> tuple[str, str]:
    found, outcome = result._confirmation, result._outcome
    evidence = units.count(found.runs, "fresh round")
    if (interval := _interval(found.low, found.high)) not in ("", _NOISY):
        evidence = f"95% interval {interval}, from {evidence}"
    if result._holds:
        before, after = (units.number(result._throughput(side)) for side in (BASELINE, TUNED))
        doubt = "" if found.verdict == "faster" else ", too few for proof; raise the budget"
        if late := [n for n, a in outcome.attempts.items() if (a.verdict, a.runs) == _UNTRIED]:
            doubt += f" · the budget ran out before {', '.join(late)}; run it again or raise it"
        speeds = f"{before} → {after} samples a second"
        return f"{_times(found.speedup)} faster", f"{speeds} · {evidence}{doubt}"
    if result._record.status != "finished":
        return "No answer", f"The search did not finish ({result._record.status})."
    if outcome.out_of_time:
        return "No answer", "The budget ran out before the baseline was measured; raise it."
    if outcome.winner is not None and not found.runs:
        return "No answer", "The budget ran out before the best set-up was confirmed; raise it."
    if outcome.winner is not None:
        more = " A larger budget may settle it." * (not found.high < CLEAR_GAIN)
        return "No proven gain", f"The best set-up gave {_times(found.speedup)} ({evidence}).{more}"
    attempts = outcome.attempts.items()
    if faster := [n for n, a in attempts if a.verdict == "rejected" and a.speedup > CLEAR_GAIN]:
        return "Nothing is safe", f"{faster[0]} was faster in one trial, but failed the loss check."
    if any(a.verdict == "untested" and not a.speedup < HOPELESS for _, a in attempts):
        return "Nothing has helped so far", "Some changes need a larger budget."
    return "Nothing helps", "No change that keeps the loss made this job measurably faster."


def _subtitle(result: Tuning) -> str:
    record = result._record
    spent = f"{units.duration(record.wall)} of {record.config['budget']:g} s"
    return f"{headlines.subtitle(record)} · {spent}"


def _notes(result: Tuning) -> list[tuple[str, str]]:
    findings = [("Finding", message.replace("`", "")) for message in result._outcome.findings]
    return [*findings, *headlines.notes(result._record)]


def _call(result: Tuning) -> str:
    options = ", ".join(f"{key}={value!r}" for key, value in result.options.items())
    return f"perfnb.train(model, data, {options})"


def _bar(row: _Row, longest: float) -> str:
    """Draw a speed-up on a log scale, to the right of 1× if it is faster."""
    if not row.speedup > 0:
        return ""
    width = max(0.5, 50 * abs(math.log(row.speedup)) / longest)
    return (
        f'<div style="height:10px;margin-left:{50 if row.speedup >= 1 else 50 - width:.1f}%;'
        f'width:{width:.1f}%;background-color:{row.color}"></div>'
    )


def _line(*cells: tuple[str, int, str]) -> str:
    box = '<div style="display:inline-block;vertical-align:middle;width:'
    boxes = (f'{box}{width}%;{style}">{content}</div>' for content, width, style in cells)
    return f'<div style="margin:2px 0">{"".join(boxes)}</div>'


def _columns(first: str, bar: str, cells: tuple[str, ...], note: str) -> str:
    speedup, interval, rounds, verdict = map(markup.text, cells)
    right = "text-align:right"
    return _line(
        (first, 14, ""),
        (bar, 16, ""),
        (speedup, 8, right),
        (interval, 12, f"{right};{markup.MUTED}"),
        (rounds, 6, f"{right};{markup.MUTED}"),
        (verdict, 12, f"text-align:center;color:{_COLORS.get(verdict, GREY)}"),
        (markup.text(note), 31, markup.MUTED),
    )


def _block(title: str, code: str) -> str:
    return (
        f'<div style="margin-top:10px"><b>{title}</b></div><pre style="margin:4px 0 0;padding:8px '
        f'10px;border-radius:4px;background-color:rgba(133,139,148,0.12);white-space:pre-wrap">'
        f"{markup.text(code.strip())}</pre>"
    )


def html(result: Tuning) -> str:
    headline, detail = _headline(result)
    sections = dict(_sections(result))
    speedups = [row.speedup for rows in sections.values() for row in rows if row.speedup > 0]
    longest = max(abs(math.log(speedup)) for speedup in (1.5, *speedups))
    parts = [
        f"<div>{markup.title(result._record.name)} "
        f'<span style="margin-left:8px;{markup.MUTED}">{markup.text(_subtitle(result))}</span>'
        '</div><div style="margin:8px 0">'
        f'<span style="font-size:24px;font-weight:600;margin-right:10px'
        f'{f";color:{GREEN}" if result._holds else ""}">{headline}</span> '
        f"{markup.text(detail)}</div>"
    ]
    headings: tuple[str, ...] = _HEADINGS
    for title, rows in sections.items():
        parts.append(f'<div style="margin-top:6px;border-top:1px solid {markup.RULE}"></div>')
        if title == "Not tried":
            parts.append(_line((f"<b>{title}</b>", 99, "")))
            for row in rows:
                parts.append(_line((row.name, 14, ""), (markup.text(row.note), 85, markup.MUTED)))
            continue
        parts.append(_columns(f"<b>{title}</b>", "", headings, ""))
        headings = ("",) * len(headings)
        parts += [_columns(r.name, _bar(r, longest), r.cells, r.note) for r in rows]
    if result._holds:
        parts += [_block(_PASTE, result.code), _block("Or, as **tuning.options", _call(result))]
    parts.append('<div style="margin-top:8px"></div>')
    parts += [markup.captioned(*note) for note in _notes(result)]
    if speedups:
        parts.append(f'<div style="{markup.MUTED}">{_LEGEND}</div>')
    return markup.frame("tuning", *parts)


def summary(result: Tuning) -> Group:
    headline, detail = _headline(result)
    table = terminal.table(["", *_HEADINGS], [], (0, 4), no_wrap=True)
    notes = Table.grid(padding=(0, 2))  # as a column, a narrow terminal would squeeze them
    untried = Table.grid(padding=(0, 2))
    for title, rows in _sections(result):
        (untried if title == "Not tried" else table).add_row(Text(title, "bold"))
        for row in rows:
            if title == "Not tried":
                untried.add_row(f"  {row.name}", Text(row.note, "dim"))
            else:
                verdict = Text(row.cells[3], _COLORS.get(row.cells[3], GREY))
                table.add_row(f"  {row.name}", *row.cells[:3], verdict)
                if row.note:
                    notes.add_row(f"  {row.name}", Text(row.note, "dim"))
    return Group(
        Text.assemble((result._record.name, "bold"), f": {_subtitle(result)}"),
        Text.assemble((headline, f"bold {GREEN}" if result._holds else "bold"), f" · {detail}"),
        *(part for grid in (table, notes, untried) if grid.row_count for part in ("", grid)),
        "",
        *(terminal.labelled(topic, note) for topic, note in _notes(result)),
    )


def _to_paste(result: Tuning) -> str:
    """Return the code apart from the summary, whose layout would wrap its lines."""
    return f"\n# {_PASTE}:\n{result.code}\n# Or: {_call(result)}" if result._holds else ""


def bundle(result: Tuning) -> dict[str, str]:
    text = terminal.plain_text(summary(result), _WIDTH) + _to_paste(result)
    return {"text/html": html(result), "text/plain": text}


def print_summary(result: Tuning) -> None:
    console = terminal.console()
    console.print(summary(result))
    if code := _to_paste(result):
        console.print(code, soft_wrap=True)
