"""The timed rounds in a benchmark's record, and the verdicts among its own candidates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from perfnb.analysis.compare.verdict import UNTESTED, Verdict, judge_each, of_baseline
from perfnb.records.record import Record
from perfnb.records.rows import Floats

AGAINST_TORCH = ("kernels", "memory")
"""Suites whose baseline is the fastest of several ways to do the work in stock torch."""


@dataclass(frozen=True, eq=False)
class Timed:
    """One candidate in one case. Times are in seconds per call."""

    case: str
    name: str
    role: str
    nbytes: int
    error: str | None
    warm_up: float
    times: Floats
    """By round; NaN where it has none, and throughout if it failed."""
    entry: Mapping[str, Any] = field(default_factory=dict)
    """All that the suite noted of it."""

    @property
    def ingest(self) -> dict[str, float]:
        """Of a loader, whose call is an epoch; NaN for what was not measured. Otherwise empty."""
        if "images" not in self.entry:
            return {}
        peak = self.entry["peak_bytes"]
        return {
            "images_per_second": self.entry["images"] / self.median,
            "first_batch": self.entry["first_batch"],
            "peak_bytes": math.nan if peak is None else peak,
        }

    def percentile(self, percent: float) -> float:
        known = self.times[~np.isnan(self.times)]
        return float(np.percentile(known, percent)) if len(known) else math.nan

    @property
    def median(self) -> float:
        return self.percentile(50)


Cases = dict[str, list[Timed]]


def is_benchmark(record: Record) -> bool:
    return record.kind in ("bench", "tune")


def read_cases(record: Record) -> Cases:
    """Of an unfinished record only the complete rounds, or, of several cases, the complete ones."""
    rows = record.metrics.read()
    codes = {name: code for code, name in enumerate(record.metric_names)}
    entries: dict[str, list[dict]] = {}
    for entry in record.config.get("candidates", ()):
        entries.setdefault(entry["case"], []).append(entry)
    last, cases = int(rows["step"].max(initial=0)), {}
    for case, members in entries.items():
        table = np.full((len(members), last + 1), np.nan)
        for row, entry in zip(table, members, strict=True):
            mine = rows["name"] == codes.get(f"{case} | {entry['name']}", -1)
            row[rows["step"][mine].astype(np.intp)] = rows["value"][mine]
        failed = np.array([bool(entry.get("error")) for entry in members])
        table[failed, 1:] = np.nan
        if record.status != "finished":
            complete = ~np.isnan(table[~failed, 1:]).any(axis=0)
            table[:, 1:][:, ~complete] = np.nan
            needed = record.config["repeats"] if len(entries) > 1 else 0 if failed.any() else 1
            if "rounds" in members[0]:  # its cases differ in their number of rounds
                needed = 1
            if complete.sum() < needed:
                continue
        cases[case] = [
            Timed(case, e["name"], e["role"], e["bytes"], e.get("error"), row[0], row[1:], e)
            for e, row in zip(members, table, strict=True)
        ]
    return cases


def over_cases(series: list[Floats]) -> Floats:
    """Each round's geometric mean over the cases."""
    with np.errstate(divide="ignore"):
        return np.exp(np.log(series).mean(axis=0))


def reference(members: list[Timed]) -> Timed:
    """What the others of a case are measured against: its fastest baseline."""
    baselines = [timed for timed in members if timed.role == "baseline"] or members[:1]
    return min(baselines, key=lambda timed: np.nan_to_num(timed.median, nan=math.inf))


def by_case(cases: Cases, margin: float) -> dict[Timed, Verdict]:
    """A verdict for all but the copies. The candidates of all cases share one correction."""
    against = {case: reference(members) for case, members in cases.items()}
    found: dict[Timed, Verdict] = {}
    for role in ("baseline", "candidate"):
        members = (timed for members in cases.values() for timed in members if timed.role == role)
        pairs = {t: (against[t.case].times, t.times) for t in members if t is not against[t.case]}
        found |= _judged(pairs, margin)
    return found | {timed: of_baseline(timed.times) for timed in against.values()}


def overall(record: Record, cases: Cases, margin: float) -> dict[str, Verdict]:
    """By name, the baseline first: the geometric mean of its speed-ups over the cases."""
    if not cases:
        return {}
    against = {case: reference(members) for case, members in cases.items()}
    named: dict[str, list[Timed]] = {}
    for members in cases.values():
        for timed in members:
            if timed.role == "candidate":
                named.setdefault(timed.name, []).append(timed)
    pairs = {
        name: (
            over_cases([against[t.case].times for t in all_]),
            over_cases([t.times for t in all_]),
        )
        for name, all_ in named.items()
    }
    first = (
        "torch" if record.config["suite"] in AGAINST_TORCH else next(iter(against.values())).name
    )
    own = of_baseline(over_cases([timed.times for timed in against.values()]))
    verdicts = judge_each(pairs, paired=True, margin=margin)
    return {first: own} | {n: _checked(v, named[n]) for n, v in verdicts.items()}


def _judged(pairs: dict[Timed, tuple[Floats, Floats]], margin: float) -> dict[Timed, Verdict]:
    verdicts = judge_each(pairs, paired=True, margin=margin)
    return {timed: _checked(verdict, [timed]) for timed, verdict in verdicts.items()}


def _checked(verdict: Verdict, members: list[Timed]) -> Verdict:
    """A candidate that has no times because it never had its turn did not fail."""
    if verdict.verdict == "failed" and not any(timed.error for timed in members):
        return UNTESTED
    return verdict
