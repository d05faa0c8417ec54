"""A benchmark's record as speed-ups with intervals."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from perfnb.records.record import Record
from perfnb.records.rows import Floats

MARGIN = 0.02
"""A difference that is shown to be within this is `equivalent`."""
_CASE_COLUMNS = "case candidate median spread warm_up bandwidth of_copy speedup low high".split()


def is_benchmark(record: Record) -> bool:
    return "suite" in record.config


def interval(log_ratios: Floats, comparisons: int = 1) -> tuple[float, float, float]:
    """The geometric mean of paired ratios, with a t interval at 95% over all comparisons."""
    from scipy.stats import t

    count, mean = len(log_ratios), float(log_ratios.mean())
    if count < 2:
        return math.exp(mean), math.nan, math.nan
    half = t.ppf(1 - 0.025 / comparisons, count - 1) * log_ratios.std(ddof=1) / math.sqrt(count)
    with np.errstate(over="ignore"):
        return math.exp(mean), float(np.exp(mean - half)), float(np.exp(mean + half))


def verdict(low: float, high: float) -> str:
    if math.isnan(low):
        return "untested"
    if low >= 1 / (1 + MARGIN) and high <= 1 + MARGIN:
        return "equivalent"
    return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


class Comparison:
    """The result of `bench`. Times are in seconds per call, and bandwidth in bytes a second."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def __repr__(self) -> str:
        return f"<Comparison {self.id} {self._record.name!r}>"

    @property
    def id(self) -> str:
        """The stored run that holds the timings."""
        return self._record.id

    def _by_case(self) -> dict[str, list[dict[str, Any]]]:
        """The cases whose rounds are all done. Each candidate has its times and its log ratios."""
        record = self._record
        cases: dict[str, list[dict[str, Any]]] = {}
        rows = record.metrics.read()
        times = {n: rows["value"][rows["name"] == i] for i, n in enumerate(record.metric_names)}
        for entry in record.config["candidates"]:
            found = times.get(f"{entry['case']} | {entry['name']}", np.empty(0))
            cases.setdefault(entry["case"], []).append(
                {**entry, "warm_up": found[:1], "times": found[1:]}
            )
        repeats = record.config["repeats"]
        cases = {c: es for c, es in cases.items() if all(len(e["times"]) == repeats for e in es)}
        for entries in cases.values():
            best = min((e["times"] for e in entries if e["role"] == "baseline"), key=np.median)
            for entry in entries:
                entry["log_ratios"] = np.log(best / entry["times"])
        return cases

    @property
    def cases(self) -> pd.DataFrame:
        """A row per case and candidate. `speedup` is against the case's fastest stock candidate."""
        rows = []
        for case, entries in self._by_case().items():
            copy = next(e["bytes"] / np.median(e["times"]) for e in entries if e["role"] == "copy")
            for entry in entries:
                first, median, third = np.percentile(entry["times"], (25, 50, 75))
                speed = entry["bytes"] / median
                gain = (math.nan,) * 3 if entry["role"] == "copy" else interval(entry["log_ratios"])
                timing = median, third - first, entry["warm_up"][0]
                rows.append((case, entry["name"], *timing, speed, speed / copy, *gain))
        return pd.DataFrame(rows, columns=_CASE_COLUMNS)

    @property
    def table(self) -> pd.DataFrame:
        """A row per candidate: the geometric mean of its speed-ups over the cases."""
        ratios: dict[str, list[Floats]] = {}
        for entries in self._by_case().values():
            for entry in entries:
                if entry["role"] == "candidate":
                    ratios.setdefault(entry["name"], []).append(entry["log_ratios"])
        rounds = self._record.config["repeats"]
        rows = {"torch": (1.0, 1.0, 1.0, rounds, "baseline")} if ratios else {}
        for name, by_case in ratios.items():
            speedup, low, high = interval(np.mean(by_case, axis=0), len(ratios))
            rows[name] = speedup, low, high, rounds, verdict(low, high)
        columns = ["speedup", "low", "high", "runs", "verdict"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="name"), columns)
