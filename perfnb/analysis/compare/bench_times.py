"""Reads the times from a benchmark's record, and judges its candidates against its baseline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from perfnb.analysis.compare.statistics import Key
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
    """One per round. A missing time is NaN, and so are all the times of a failed candidate."""
    entry: Mapping[str, Any]
    """Its entry in the record's `config["candidates"]`."""

    @property
    def ingest(self) -> dict[str, float]:
        """The extra figures of `bench ingest`, NaN where unmeasured. Empty for other suites."""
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

    @property
    def spread(self) -> float:
        return self.percentile(75) - self.percentile(25)

    @property
    def bandwidth(self) -> float:
        return self.nbytes / self.median if self.nbytes else math.nan


Cases = dict[str, list[Timed]]


def is_benchmark(record: Record) -> bool:
    return record.kind in ("bench", "tune")


def read_cases(record: Record) -> Cases:
    """Read the times by case. An unfinished record loses its incomplete rounds and cases."""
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


def copy_bandwidth(members: list[Timed]) -> float:
    return next((timed.bandwidth for timed in members if timed.role == "copy"), math.nan)


def over_cases(series: list[Floats]) -> Floats:
    """Return each round's geometric mean over the cases."""
    with np.errstate(divide="ignore"):
        return np.exp(np.log(series).mean(axis=0))


def _reference(members: list[Timed]) -> Timed:
    """Return a case's fastest baseline, which the others are measured against."""
    baselines = [timed for timed in members if timed.role == "baseline"] or members[:1]
    return min(baselines, key=lambda timed: np.nan_to_num(timed.median, nan=math.inf))


def by_case(cases: Cases, margin: float) -> dict[Timed, Verdict]:
    """Judge every row but the plain copies. The candidates of all cases share one correction."""
    against = {case: _reference(members) for case, members in cases.items()}
    found = {timed: of_baseline(timed.times) for timed in against.values()}
    others = [timed for members in cases.values() for timed in members if timed not in found]
    for role in ("baseline", "candidate"):
        found |= _judged({t: [t] for t in others if t.role == role}, against, margin)
    return found


def overall(record: Record, cases: Cases, margin: float) -> dict[str, Verdict]:
    """Judge each candidate on its geometric mean over the cases. The baseline comes first."""
    if not cases:
        return {}
    against = {case: _reference(members) for case, members in cases.items()}
    named: dict[str, list[Timed]] = {}
    for timed in (t for members in cases.values() for t in members if t.role == "candidate"):
        named.setdefault(timed.name, []).append(timed)
    baselines = list(against.values())
    name = "torch" if record.config["suite"] in AGAINST_TORCH else baselines[0].name
    own = of_baseline(over_cases([timed.times for timed in baselines]))
    return {name: own} | _judged(named, against, margin)


def _judged(
    candidates: dict[Key, list[Timed]], against: dict[str, Timed], margin: float
) -> dict[Key, Verdict]:
    pairs = {}
    for key, members in candidates.items():
        baseline = over_cases([against[timed.case].times for timed in members])
        pairs[key] = baseline, over_cases([timed.times for timed in members])
    verdicts = judge_each(pairs, paired=True, margin=margin)
    for key, members in candidates.items():
        if verdicts[key].verdict == "failed" and not any(timed.error for timed in members):
            verdicts[key] = UNTESTED  # it has no times because it never had its turn
    return verdicts
