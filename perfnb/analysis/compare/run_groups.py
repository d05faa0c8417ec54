"""Compares groups of runs: picks the runs and the unit of work that count, and judges them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from perfnb.analysis.compare import bench_times, same_loss, same_training, statistics, verdict
from perfnb.analysis.compare.run_summary import RunSummary
from perfnb.analysis.compare.same_training import Caveat
from perfnb.analysis.compare.verdict import Verdict
from perfnb.errors import PerfnbError
from perfnb.records.rows import Floats

Series = tuple[str, str]
"""A benchmark's case, and a candidate in it."""


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    runs: tuple[RunSummary, ...]
    """Oldest first."""

    @cached_property
    def counted(self) -> list[RunSummary]:
        """The finished runs or, if there are none, those that were stopped or are still going."""
        timed = [r for r in self.runs if r.cases is None or any(t.median > 0 for t in r.timed)]
        sound = [run for run in timed if not run.failed]
        return [run for run in sound if run.status == "finished"] or sound

    @property
    def shown(self) -> Sequence[RunSummary]:
        """The runs that count or, if none does, the failed ones, which have settings too."""
        return self.counted or self.runs


def groups_of(sides: Sequence[Sequence[RunSummary]]) -> list[Group]:
    """Make a group of each side. It takes the name of its runs, plus an id if names clash."""
    ordered = [sorted({r.id: r for r in side}.values(), key=lambda r: r.started) for side in sides]
    names = []
    for runs in ordered:
        first, *rest = dict.fromkeys(run.name for run in runs)
        names.append(f"{first} and {len(rest)} more" if rest else first)
    return [
        Group(name if names.count(name) == 1 else f"{name} ({runs[0].id})", tuple(runs))
        for name, runs in zip(names, ordered, strict=True)
    ]


class Study:
    """Groups of runs that are compared with the first one, the baseline."""

    def __init__(self, groups: Sequence[Group], margin: float) -> None:
        self.groups, self.margin = list(groups), margin
        self.baseline, *self.others = self.groups
        self.passed_over: Group | None = None
        """The group that was named first, if it could not be the baseline."""
        self._caveats: dict[tuple[Group, Group], list[Caveat]] = {}
        self.counted = [run for group in groups for run in group.counted]
        kinds = {run.cases is None: run for group in groups for run in group.runs}
        if len(kinds) > 1:
            raise PerfnbError(
                f"{kinds[False].name!r} is a benchmark and {kinds[True].name!r} is a training run; "
                "compare runs of one kind."
            )
        self.of_benchmarks = False in kinds
        if self.of_benchmarks and self.counted and not self.series:
            raise PerfnbError(
                "These benchmarks have no case in common; compare runs of the same suite, or of "
                "callables under the same names."
            )

    def against(self, baseline: Group) -> Study:
        if baseline is self.baseline:
            return self
        study = Study([baseline, *(g for g in self.groups if g is not baseline)], self.margin)
        study._caveats = self._caveats
        return study

    def with_working_baseline(self) -> Study:
        """Replace a baseline that has no times, or broke in a sweep, by the first that worked."""
        working = [group for group in self.groups if group.counted]
        if self.is_sweep:
            whole = [group for group in working if not any(run.failed for run in group.runs)]
            working = [g for g in whole if not same_loss.diverged(g.counted)] or whole or working
        if not working or working[0] is self.baseline:
            return self
        study = self.against(working[0])
        study.passed_over = self.baseline
        return study

    @property
    def is_sweep(self) -> bool:
        return bool(self.others) and self.paired

    def caveats(self, group: Group, baseline: Group | None = None) -> list[Caveat]:
        """Return how the group's work or loss differs from the baseline's."""
        base = baseline or self.baseline
        if group is not base and (base, group) not in self._caveats:
            sides = base.name, base.counted, group.name, group.counted
            self._caveats[base, group] = same_training.caveats(*sides, self.unit)
        return self._caveats.get((base, group), [])

    def _qualified(self, judged: Verdict, group: Group) -> Verdict:
        if judged.verdict == "failed" or not (found := self.caveats(group)):
            return judged
        return replace(judged, verdict=f"{judged.verdict}, {found[0].label}")

    @cached_property
    def unit(self) -> str:
        """The finest unit of work that every group has a time for."""
        if self.of_benchmarks:
            return "call"
        sides = [group.counted for group in self.groups if group.counted]
        for unit in ("sample", "step"):
            if all(any(run.seconds[unit] > 0 for run in side) for side in sides):
                return unit
        return "run"

    @cached_property
    def paired(self) -> bool:
        """Whether all are trials of the same sweeps, so that a round's times belong together."""
        sides = [[run.trial for run in g.counted] for g in self.groups if g.counted]
        if not all(all(side) and len(set(side)) == len(side) for side in sides):
            return False
        sweeps = {frozenset(trial[0] for trial in side if trial) for side in sides}
        return len(sweeps) == 1 and bool(set.intersection(*map(set, sides)))

    @cached_property
    def _timings(self) -> dict[RunSummary, dict[Series, Floats]]:
        """Each benchmark's rounds. Benchmarks of a single callable match whatever its name."""
        found = {
            run: {(t.case, t.name): t.times for t in run.timed if t.role != "copy"}
            for run in self.counted
        }
        cases = {case for timings in found.values() for case, _ in timings}
        if len(cases) == 1 and all(len(timings) == 1 for timings in found.values()):
            return {run: {(c, ""): t for (c, _), t in one.items()} for run, one in found.items()}
        return found

    @cached_property
    def series(self) -> list[Series]:
        """The cases and candidates that every benchmark has timed."""
        first, *rest = self._timings.values() or [{}]
        return [key for key in first if all(key in timings for timings in rest)]

    @property
    def unmatched(self) -> list[Series]:
        every = dict.fromkeys(key for timings in self._timings.values() for key in timings)
        return [key for key in every if key not in self.series]

    def times(self, group: Group, series: Series | None = None) -> Floats:
        """Return the seconds per unit of work, one value for each run.

        A benchmark counts as one run, because its rounds share the state of the machine.
        """
        if self.of_benchmarks:
            chosen = [series] if series else self._sound_series
            each = ([self._timings[run][key] for key in chosen] for run in group.counted)
            return np.array([statistics.typical(bench_times.over_cases(times)) for times in each])
        if not self.paired:
            return np.array([run.seconds[self.unit] for run in group.counted])
        mine = {run.trial: run.seconds[self.unit] for run in group.counted}
        trials = sorted({run.trial for run in self.counted if run.trial})
        return np.array([mine.get(trial, math.nan) for trial in trials])

    @cached_property
    def _sound_series(self) -> list[Series]:
        """A candidate that failed in the baseline has no part in the overall figure."""
        sound = [s for s in self.series if statistics.typical(self.times(self.baseline, s)) > 0]
        return sound or self.series

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """By group, the baseline first."""
        base, others = self.times(self.baseline), {g.name: self.times(g) for g in self.others}
        judged = verdict.judge(base, others, paired=self.paired, margin=self.margin)
        qualified = {g.name: self._qualified(judged[g.name], g) for g in self.others}
        return {self.baseline.name: verdict.of_baseline(base), **qualified}

    @cached_property
    def case_verdicts(self) -> dict[tuple[Series, Group], Verdict]:
        """By case of the benchmarks. They share one correction, to limit false alarms."""
        pairs = {
            (series, group): (self.times(self.baseline, series), self.times(group, series))
            for series in self.series
            for group in self.others
        }
        judged = verdict.judge_each(pairs, paired=False, margin=self.margin)
        return {key: self._qualified(found, key[1]) for key, found in judged.items()}

    def looks_slower(self, series: Series, group: Group) -> bool:
        """Whether a case has too few runs for a verdict, but is slower in most rounds."""
        found = self.case_verdicts[series, group]
        if found.word != "untested" or math.isnan(found.speedup):
            return False
        before, after = (
            np.concatenate([self._timings[run][series] for run in side.counted])
            for side in (self.baseline, group)
        )
        return verdict.looks_slower(before, after, self.margin)
