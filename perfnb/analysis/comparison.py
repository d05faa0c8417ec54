"""The public face of a comparison."""

from __future__ import annotations

import math
from dataclasses import astuple

import pandas as pd

from perfnb.analysis import rounds
from perfnb.analysis.rounds import is_benchmark
from perfnb.analysis.statistics import FAILED, MARGIN, interval, verdict
from perfnb.records.record import Record

__all__ = ["Comparison", "interval", "is_benchmark", "verdict"]

_CASE_COLUMNS = "case candidate median spread warm_up bandwidth of_copy speedup low high".split()


class Comparison:
    """The result of `bench`. Times are in seconds per call, and bandwidth in bytes a second."""

    def __init__(self, record: Record, margin: float = MARGIN) -> None:
        self._record = record
        self._margin = margin

    def __repr__(self) -> str:
        return f"<Comparison {self.id} {self._record.name!r}>"

    @property
    def id(self) -> str:
        """The stored run that holds the timings."""
        return self._record.id

    @property
    def cases(self) -> pd.DataFrame:
        """A row per case and candidate. `speedup` is against the case's fastest baseline."""
        cases, rows = rounds.read_cases(self._record), []
        verdicts = rounds.by_case(cases, self._margin)
        for case, members in cases.items():
            copy = next((t.nbytes / t.median for t in members if t.role == "copy"), math.nan)
            for timed in members:
                speed = timed.nbytes / timed.median if timed.nbytes else math.nan
                timing = timed.median, timed.percentile(75) - timed.percentile(25), timed.warm_up
                gain = astuple(verdicts.get(timed, FAILED))[:3]
                rows.append((case, timed.name, *timing, speed, speed / copy, *gain))
        return pd.DataFrame(rows, columns=_CASE_COLUMNS)

    @property
    def table(self) -> pd.DataFrame:
        """A row per candidate: the geometric mean of its speed-ups over the cases."""
        rows = rounds.overall(self._record, rounds.read_cases(self._record), self._margin)
        columns = ["speedup", "low", "high", "runs", "verdict"]
        index = pd.Index(list(rows), name="name")
        return pd.DataFrame([astuple(row) for row in rows.values()], index, columns)
