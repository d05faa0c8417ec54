"""`Comparison`, the result of `bench` and `compare`."""

from __future__ import annotations

import pandas as pd

from perfnb.analysis.compare import bench_times
from perfnb.analysis.compare.run_groups import Study
from perfnb.analysis.compare.statistics import typical
from perfnb.analysis.compare.verdict import FAILED, MARGIN, Verdict
from perfnb.analysis.compare.warning_messages import warnings_about
from perfnb.analysis.compare.winner import winner
from perfnb.records.record import Record

_CASE_COLUMNS = "case candidate median spread warm_up bandwidth of_copy speedup low high".split()
_ACROSS_COLUMNS = "case candidate name baseline time speedup low high runs verdict".split()


class Comparison:
    """The result of `bench` or `compare`. Times are in seconds, and bandwidth in bytes a second."""

    def __init__(self, source: Record | Study, margin: float = MARGIN) -> None:
        self._source = source
        """Either one benchmark, whose candidates are compared, or groups of runs."""
        self._margin = margin

    def __repr__(self) -> str:
        if isinstance(self._source, Record):
            return f"<Comparison {self.id} {self._source.name!r}>"
        return f"<Comparison of {', '.join(repr(group.name) for group in self._source.groups)}>"

    @property
    def id(self) -> str | None:
        """The stored run that holds a benchmark's timings; None for a comparison of runs."""
        return self._source.id if isinstance(self._source, Record) else None

    @property
    def table(self) -> pd.DataFrame:
        """A row per candidate, the baseline first; for a benchmark, over all its cases."""
        rows = self._verdicts()
        columns = ["speedup", "low", "high", "runs", "verdict"]
        index = pd.Index(list(rows), name="name")
        return pd.DataFrame([found.row for found in rows.values()], index, columns)

    @property
    def cases(self) -> pd.DataFrame:
        """A row per case and candidate of a benchmark, against the case's fastest baseline.

        For `ingest` it also has `images_per_second first_batch peak_bytes`.
        For several benchmarks, each row compares a case and candidate with the first benchmark.
        """
        if isinstance(self._source, Record):
            return _own_cases(self._source, self._margin)
        study, rows = self._source, []
        for (series, group), found in study.case_verdicts.items():
            times = (typical(study.times(side, series)) for side in (study.baseline, group))
            rows.append((*series, group.name, *times, *found.row))
        return pd.DataFrame(rows, columns=_ACROSS_COLUMNS)

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the verdicts, such as runs that were not interleaved."""
        return [] if isinstance(self._source, Record) else warnings_about(self._source)

    @property
    def winner(self) -> str | None:
        """The fastest name among the runs that did the baseline's work and learned as well.

        None if the times do not show one, and for a single benchmark.
        """
        return None if isinstance(self._source, Record) else winner(self._source).name

    def _verdicts(self) -> dict[str, Verdict]:
        if isinstance(source := self._source, Record):
            return bench_times.overall(source, bench_times.read_cases(source), self._margin)
        return source.verdicts

    def _case_verdicts(self) -> dict[str, Verdict]:
        """Return each case's verdicts by a label, if there is more than one case."""
        if isinstance(self._source, Record):
            cases = bench_times.read_cases(self._source)
            judged = bench_times.by_case(cases, self._margin) if len(cases) > 1 else {}
            return {f"{t.name} in {t.case}": v for t, v in judged.items() if t.role == "candidate"}
        across = self._source.case_verdicts if len(self._source.series) > 1 else {}
        return {f"{g.name} in {' | '.join(series)}": v for (series, g), v in across.items()}


def _own_cases(record: Record, margin: float) -> pd.DataFrame:
    cases, rows = bench_times.read_cases(record), []
    verdicts = bench_times.by_case(cases, margin)
    for case, members in cases.items():
        copy = bench_times.copy_bandwidth(members)
        for timed in members:
            timing = timed.median, timed.spread, timed.warm_up, timed.bandwidth
            gain = verdicts.get(timed, FAILED).row[:3]
            rows.append((case, timed.name, *timing, timed.bandwidth / copy, *gain))
    loaders = pd.DataFrame([timed.ingest for members in cases.values() for timed in members])
    return pd.DataFrame(rows, columns=_CASE_COLUMNS).join(loaders)
