"""A comparison's tables as plain cells, for both HTML and the terminal."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from perfnb.analysis.compare import differences
from perfnb.analysis.compare.run_groups import Group, Study
from perfnb.analysis.compare.run_summary import PERCENTS
from perfnb.analysis.compare.statistics import typical
from perfnb.analysis.compare.verdict import Verdict
from perfnb.records.record import PHASES
from perfnb.views import units, verdicts

_STEP_TIMES = {"median": 50, "95th percentile": 95, "99th percentile": 99, "slowest": 100}
_PARTS_OF_A_RUN = {"wall time": PHASES, "set-up": ("setup",), "validation": ("validation",)}

Cells = list[list[str]]


@dataclass(frozen=True)
class Line:
    label: str
    group: Group
    figures: list[str]
    verdict: Verdict
    looks_slower: bool = False


def title(study: Study) -> str:
    names, base = [group.name for group in study.others], study.baseline.name
    if len(names) > 2:
        return f"{len(names)} candidates against {base}"
    return f"{' and '.join(names)} against {base}" if names else base


def method(study: Study) -> str:
    measure = {"run": "wall time", "call": "time per call"}.get(study.unit)
    parts = [measure or f"time per {study.unit} after warm-up"]
    if len(study.series) > 1:
        parts.append(f"geometric mean of {len(study.series)} timings")
    if any(not math.isnan(study.verdicts[group.name].low) for group in study.others):
        parts.append("paired by round" if study.paired else "Welch interval")
        parts.append(f"margin {100 * study.margin:g}%")
    return " · ".join(parts)


def overview(study: Study) -> tuple[list[str], list[Line]]:
    """Return the headings of the figures, and a line for each group."""
    heading = {"sample": "samples a second", "run": "wall time"}.get(study.unit)
    lines = []
    for group in study.groups:
        seconds, verdict = typical(study.times(group)), study.verdicts[group.name]
        speed = study.unit == "sample" and seconds > 0
        figure = units.number(1 / seconds) if speed else verdicts.time(seconds)
        lines.append(Line(group.name, group, [f"{verdict.runs:,}", figure], verdict))
    return ["runs", heading or f"per {study.unit}"], lines


def cases(study: Study) -> tuple[list[str], list[Line]]:
    """Like `overview`, with a line for each case of the benchmarks, unless there is only one."""
    lines = []
    for (series, group), verdict in study.case_verdicts.items():
        label = " · ".join(part for part in series if part not in ("", "call"))
        label += f" · {group.name}" if len(study.others) > 1 else ""
        times = (typical(study.times(side, series)) for side in (study.baseline, group))
        figures = list(map(verdicts.time, times))
        lines.append(Line(label, group, figures, verdict, study.looks_slower(series, group)))
    return ["baseline", "per call"], lines if len(study.series) > 1 else []


def tally(lines: list[Line]) -> str:
    """Count the cases that are slower or that failed."""
    counts = {
        "slower": sum(line.verdict.word == "slower" for line in lines),
        "failed": sum(line.verdict.verdict == "failed" for line in lines),
        "slower in most rounds, but untested": sum(line.looks_slower for line in lines),
    }
    found = [f"{count} of {len(lines)} {what}" for what, count in counts.items() if count]
    return "; ".join(found) or f"none of {len(lines)} is shown to be slower"


def change(before: float, after: float) -> list[str]:
    sign = "+" if after > before else "−" if after < before else ""
    return [verdicts.time(before), verdicts.time(after), sign + verdicts.time(abs(after - before))]


def settings(study: Study) -> Cells:
    def word(value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        return units.MISSING if value is None else str(value)

    def cell(key: str, found: list[Any]) -> str:
        words = [word(value) for value in found or [None]]
        words = [commit[:8] for commit in words] if key == "git_commit" else words
        return ", ".join(words) if len(words) <= 4 else f"{len(words)} values"

    rows = [[key, *(cell(key, v) for v in found)] for key, found in differences.settings(study)]
    # A setting that one kind of run does not record is no difference where it is off.
    return [row for row in rows if set(row[1:]) != {units.MISSING, "off"}]


def bests(study: Study) -> Cells:
    """For each metric, give the median and the range of each group's best values."""

    def cell(name: str, group: Group) -> str:
        if not (found := [run.bests[name].value for run in group.shown if name in run.bests]):
            return units.MISSING
        figures = min(found), float(np.median(found)), max(found)
        low, middle, high = (units.metric(name, value) for value in figures)
        return middle if low == high else f"{middle} ({low} to {high})"

    names = dict.fromkeys(name for g in study.groups for run in g.shown for name in run.bests)
    return [[name, *(cell(name, group) for group in study.groups)] for name in names]


def step_times(study: Study) -> Cells:
    """Give each percentile's median over a group's runs, and the slowest step of any run."""
    sides = [[r.step_times for r in g.shown if r.step_times is not None] for g in study.groups]
    rows = []
    for label, percent in _STEP_TIMES.items():
        found = [[float(np.interp(percent, PERCENTS, t)) for t in side] for side in sides]
        pick: Any = max if percent == 100 else np.median
        rows.append([label, *(verdicts.time(pick(f) if f else math.nan) for f in found)])
    return rows if any(sides) else []


def whole_runs(study: Study) -> Cells:
    """Give each group's median wall time, set-up and validation, which the speed-up ignores."""
    if study.of_benchmarks:
        return []
    sides = [group.shown for group in study.groups]
    rows = [["steps", *(f"{np.median([run.steps for run in runs]):,.0f}" for runs in sides)]]
    for label, phases in _PARTS_OF_A_RUN.items():
        seconds = [
            float(np.median([sum(run.phases["run"][phase] for phase in phases) for run in runs]))
            for runs in sides
        ]
        if any(seconds):
            rows.append([label, *(units.duration(s) if s else "0" for s in seconds)])
    return rows
