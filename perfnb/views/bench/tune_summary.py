"""What `tune` found: the gain, what each change gave, and code to paste."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group
from rich.table import Table
from rich.text import Text

from perfnb.analysis.calls import train_line
from perfnb.analysis.compare.statistics import typical
from perfnb.analysis.compare.tune_result import BASELINE, TUNED, Tuning
from perfnb.analysis.compare.verdict import CLEAR_GAIN, MARGIN
from perfnb.options import OFF, as_keywords
from perfnb.views import headlines, layout, markup, offers, terminal, units
from perfnb.views.charts import GREEN, GREY, ORANGE, RED
from perfnb.views.layout import Cell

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
    titles = "Helped", "Kept, unproven", "Looked good", "Left out", "Not tried"
    sections: dict[str, list[_Row]] = {title: [] for title in titles}
    for name, row in result.table.iterrows():
        tried = row.runs > 0 or row.verdict == "failed"
        verdict = row.verdict if tried else ""
        cells = _times(row.speedup), _interval(row.low, row.high), str(row.runs or ""), verdict
        section = "Left out" if tried else "Not tried"
        if result._outcome.attempts[str(name)].helped:
            in_use = "Helped" if row.verdict == "faster" else "Kept, unproven"
            section = in_use if result._holds else "Looked good"
        color = _COLORS.get(row.verdict, GREY)
        sections[section].append(_Row(str(name), row.speedup, cells, row.note, color))
    return ((title, rows) for title, rows in sections.items() if rows)


def _headline(result: Tuning) -> tuple[str, str]:
    found, outcome = result._confirmation, result._outcome
    evidence = units.count(found.runs, "fresh round")
    if (interval := _interval(found.low, found.high)) not in ("", _NOISY):
        evidence = f"95% interval {interval}, from {evidence}"
    late = [n for n, a in outcome.attempts.items() if (a.verdict, a.runs) == _UNTRIED]
    if result._holds:
        before, after = (units.number(result._throughput(side)) for side in (BASELINE, TUNED))
        doubt = "" if found.verdict == "faster" else ", too few for a close figure"
        doubt += f" · time ran out before {', '.join(late)}" * bool(late)
        doubt += f". {outcome.needs}" * bool(doubt and outcome.needs)
        speeds = f"{before} → {after} samples a second"
        return f"{_times(found.speedup)} faster", f"{speeds} · {evidence}{doubt}"
    if result._record.status != "finished":
        return "No answer", f"The search did not finish ({result._record.status})."
    headline, why = _without_a_gain(result, evidence)
    return headline, f"{why} {outcome.needs}".strip()


def _without_a_gain(result: Tuning, evidence: str) -> tuple[str, str]:
    found, outcome = result._confirmation, result._outcome
    if outcome.out_of_time:
        return "Too short to tell", "Time ran out before the baseline was measured."
    if outcome.winner is not None and not found.runs:
        return "Too short to tell", "Time ran out before the best set-up was confirmed."
    if outcome.winner is not None and not found.high < 1 + 3 * MARGIN:
        headline = "Too short to tell" if outcome.needs else "No proven gain"
        return headline, f"The best set-up gave {_times(found.speedup)} ({evidence})."
    attempts = outcome.attempts.items()
    if faster := [n for n, a in attempts if a.verdict == "rejected" and a.speedup > CLEAR_GAIN]:
        return "Nothing is safe", f"{faster[0]} was faster in one trial, but failed the loss check."
    if unsettled := ", ".join(name for name, attempt in attempts if attempt.is_open):
        if outcome.needs:
            return "Too short to tell", f"Time ran out before this was settled: {unsettled}."
        return "Could not tell", f"The step times vary too much to settle this: {unsettled}."
    if outcome.suggestion:
        return "No gain from what was tried", ""
    return "Nothing helps", "No change that was tried made this job measurably faster."


def _subtitle(result: Tuning) -> str:
    record = result._record
    spent = (
        f"{units.duration(result._outcome.spent or record.wall)} of {record.config['budget']:g} s"
    )
    return f"{headlines.subtitle(record)} · trials took {spent}"


def _notes(result: Tuning) -> list[tuple[str, str]]:
    findings = [("Finding", message.replace("`", "")) for message in result._outcome.findings]
    return [*_whole_run(result), *findings, *headlines.notes(result._record)]


def _whole_run(result: Tuning) -> list[tuple[str, str]]:
    """Project the time of all the loop's steps, before and after."""
    record, sides = result._record, (BASELINE, TUNED)[: 1 + result._holds]
    steps = [typical(result._rounds(side)) for side in sides]
    if not record.planned_steps or not all(step > 0 for step in steps):
        return []
    times = " → ".join(units.duration(record.planned_steps * step) for step in steps)
    count = f"{'Up to ' * record.may_end_sooner}{record.planned_steps:,} steps"
    return [("Whole run", f"{count} take about {times}, plus set-up and validation.")]


def _to_apply(result: Tuning) -> list[tuple[str, str]]:
    """Titles and code, with the shortest way first."""
    if not result._holds:
        return []
    if line := result._outcome.line:
        return [("Next time, start with", line), ("Or paste above your loop", result.code)]
    ways = [("Paste above your loop", result.code)]
    if call := result._record.config.get("call"):
        job = {key: word for key, word in call["arguments"].items() if key not in (*OFF, "plain")}
        line = train_line({"program": call["program"], "arguments": job}, result.options)
        return [*ways, ("Or train with them", line)]
    return [*ways, ("Or give train these, as **tuning.options", as_keywords(result.options))]


def _bar(row: _Row, longest: float) -> str:
    """Draw a speed-up on a log scale, to the right of 1× if it is faster."""
    if not row.speedup > 0:
        return ""
    width = max(0.5, 50 * abs(math.log(row.speedup)) / longest)
    return (
        f'<div style="height:10px;margin-left:{50 if row.speedup >= 1 else 50 - width:.1f}%;'
        f'width:{width:.1f}%;background-color:{row.color}"></div>'
    )


def _columns(first: str, bar: str, cells: tuple[str, ...], note: str) -> str:
    speedup, interval, rounds, verdict = map(markup.text, cells)
    muted = f"text-align:right;{markup.MUTED}"
    return layout.row(
        [Cell(first, 150, ""), Cell(bar, 70, "")],
        [
            Cell(speedup, 62),
            Cell(interval, 96, muted),
            Cell(rounds, 52, muted),
            Cell(verdict, 98, f"text-align:center;color:{_COLORS.get(verdict, GREY)}"),
        ],
        [Cell(markup.text(note), 220, markup.MUTED)],
    )


def _block(title: str, code: str, cell: str = "") -> str:
    return f'<div style="margin:10px 0"><b>{markup.text(title)}</b>{markup.code(code, cell)}</div>'


def html(result: Tuning, origin: offers.Origin | None = None) -> str:
    def block(title: str, code: str) -> str:
        return _block(title, code, origin.cell(code) if origin and code[0] == "%" else "")

    headline, detail = _headline(result)
    sections = dict(_sections(result))
    speedups = [row.speedup for rows in sections.values() for row in rows if row.speedup > 0]
    longest = max(abs(math.log(speedup)) for speedup in (1.5, *speedups))
    parts = [
        f"<div>{markup.title(result._record.name)} "
        f'<span style="{markup.MUTED}">{markup.text(_subtitle(result))}</span>'
        '</div><div style="margin:8px 0">'
        f'<span style="font-size:24px;font-weight:600;margin-right:10px'
        f'{f";color:{GREEN}" if result._holds else ""}">{headline}</span> '
        f"{markup.text(detail)}</div>"
    ]
    if result._outcome.suggestion:
        advice, command, _ = result._outcome.suggestion.split("`", 2)
        parts.insert(0, block(advice, command))
    headings: tuple[str, ...] = _HEADINGS
    untried = sections.pop("Not tried", [])
    rule = f'<div style="margin-top:6px;border-top:1px solid {markup.RULE}"></div>'
    for title, rows in sections.items():
        parts.append(rule)
        parts.append(_columns(f"<b>{title}</b>", "", headings, ""))
        headings = ("",) * len(headings)
        parts += [_columns(markup.text(r.name), _bar(r, longest), r.cells, r.note) for r in rows]
    parts += [block(*way) for way in _to_apply(result)]
    if untried:
        parts.append('<div style="margin-top:10px"><b>Not tried</b></div>')
    for note in dict.fromkeys(row.note for row in untried):
        names = ", ".join(row.name for row in untried if row.note == note)
        why = Cell(markup.text(note), 420, markup.MUTED)
        parts.append(layout.row([Cell(markup.text(names), 180, "padding-right:12px")], [why]))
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
        *[Text(result._outcome.suggestion, "bold")] * bool(result._outcome.suggestion),
        Text.assemble(
            (headline, f"bold {GREEN}" if result._holds else "bold"), f" · {detail}" * bool(detail)
        ),
        *(part for grid in (table, notes, untried) if grid.row_count for part in ("", grid)),
        "",
        *(terminal.labelled(topic, note) for topic, note in _notes(result)),
    )


def _to_paste(result: Tuning) -> str:
    """Return the code apart from the summary, whose layout would wrap its lines."""
    return "".join(f"\n# {title}:\n{code.strip()}\n" for title, code in _to_apply(result))


def bundle(result: Tuning) -> dict[str, str]:
    text = terminal.plain_text(summary(result), _WIDTH) + _to_paste(result)
    return {"text/html": html(result, offers.origin_of(result._record)), "text/plain": text}


def print_summary(result: Tuning) -> None:
    console = terminal.console()
    console.print(summary(result))
    if code := _to_paste(result):
        console.print(code, soft_wrap=True)
