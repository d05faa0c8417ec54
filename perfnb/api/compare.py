"""`perfnb.compare`."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from perfnb.analysis.compare import gate
from perfnb.analysis.compare.bench_times import is_benchmark
from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.run_groups import Study, groups_of
from perfnb.analysis.compare.run_summary import RunSummary, summarize
from perfnb.analysis.compare.verdict import MARGIN
from perfnb.api import screen
from perfnb.errors import PerfnbError, as_typed_here
from perfnb.records import format, store, user_files
from perfnb.records.masking.text import mask_label
from perfnb.records.record import Record
from perfnb.records.run import Run

One = str | Run | Comparison
Side = One | Sequence[One]
_Member = Path | Record | RunSummary

_READERS = 2
"""How many runs are read at once. Reading a million steps takes a few hundred megabytes."""


def compare(
    baseline: Side | None = None,
    *others: Side,
    margin: float | str = MARGIN,
    fail_if_slower: float | str | None = None,
    html: str | os.PathLike[str] | None = None,
    display: bool = True,
) -> Comparison:
    """Compare runs with a baseline, giving each a speed-up, an interval and a verdict.

    Args:
        baseline: A `Run`, a `Comparison`, an id, `"last"`, a name (all its finished runs), or a
            list of those for a group. With none, pick from a table, starting with the newest.
        others: The same, one for each candidate.
        margin: A difference that is shown to be within this is `equivalent`: 0.02 or `"2%"`.
        fail_if_slower: Raise `PerfnbError` unless every candidate, and every case of a benchmark,
            is shown to take at most this much longer: 0.05 or `"5%"`. Its `exit_status` is 1 for
            a proven slowdown, and 2 if the runs cannot decide.
        html: Also write the view to this file, which needs no network.
        display: Show the view. Without it, the view's warnings are Python warnings.
    """
    margin = _share("margin", margin)
    limit = None if fail_if_slower is None else _share("fail_if_slower", fail_if_slower)
    path = None if html is None else user_files.as_path("html", html)
    if baseline is None and (others or limit is not None):
        raise PerfnbError("There is no baseline; name it first, and then the runs to compare.")
    reader = _Reader(margin, is_gate=limit is not None)
    sides = reader.index.newest_sides() if baseline is None else [baseline, *others]
    result = Comparison(reader.source(sides), margin)
    if display and baseline is None and screen.notebook() is not None:
        from perfnb.views.compare import picker

        picker.show(reader.index.headers, sides, result, reader.source)
    elif display:
        screen.show(result)
    else:
        for warning in result.warnings:
            warnings.warn(as_typed_here(warning), stacklevel=2)
    if path is not None:
        from perfnb.views.compare.html import page

        print(f"Wrote {user_files.write_page(path, page(result))}")
    if limit is not None:
        gate.enforce(result, limit)
    return screen.as_result(result, shown=display)


def _share(name: str, given: Any) -> float:
    """Read 0.05 or '5%'. A bare 5 is refused: as 500% it would let every regression through."""
    value, percent = math.nan, isinstance(given, str) and given.strip().endswith("%")
    if isinstance(given, str):
        with suppress(ValueError):
            value = float(given.strip().removesuffix("%")) / (100 if percent else 1)
    elif isinstance(given, numbers.Real) and not isinstance(given, bool):
        value = float(given)
    if not 0 <= value < (math.inf if percent else 1):
        raise PerfnbError(f"{name} is {given!r:.40}; give a share such as '5%' or 0.05.")
    return value


class _Reader:
    """Turns arguments into runs. It lists the store at most once, and reads a run only once."""

    def __init__(self, margin: float, is_gate: bool) -> None:
        self._margin, self._is_gate = margin, is_gate
        self._summaries: dict[Path, RunSummary] = {}

    @cached_property
    def index(self) -> store.Index:
        return store.Index()

    def source(self, given: Sequence[Any]) -> Record | Study:
        sides: list[list[_Member]] = []
        lost: tuple[str, ...] = ("failed", "crashed") if len(given) > 1 else ()
        if self._is_gate:
            lost = ("failed", "crashed", "interrupted", "running")
        for side in given:
            if isinstance(side, Comparison) and isinstance(side._source, Study):
                sides += [list(group.runs) for group in side._source.groups]
            else:
                sides.append(list(self._members(side, lost)))
        if list(map(len, sides)) == [1] and not isinstance(only := sides[0][0], RunSummary):
            record = format.read_record(only) if isinstance(only, Path) else only
            if is_benchmark(record):
                return record
            sides = [[record]]
        with ThreadPoolExecutor(_READERS, "perfnb reader") as pool:
            pending = [pool.map(self._summary, side) for side in sides]
            runs = [list(side) for side in pending]
        if len(runs) == 1 and sum(run.cases is not None for run in runs[0]) > 1:
            # One group alone has no verdict, so compare its newest benchmark with the earlier ones.
            runs.append([max(runs[0], key=lambda run: run.started)])
        return Study(groups_of(_apart(runs)), self._margin).with_working_baseline()

    def _members(self, side: Any, lost: tuple[str, ...]) -> Iterator[_Member]:
        """Yield a side's runs. A name includes runs with a status in `lost`, to warn of them."""
        if isinstance(side, str):
            index = self.index
            is_one_name = any(h["name"] == mask_label(side) for h in index.headers)
            names = set(map(mask_label, [side] if is_one_name else side.split(",")))
            ids = (h["id"] for h in index.headers if h["name"] in names and h["status"] in lost)
            yield from dict.fromkeys([*index.find_all(side), *map(index.home.joinpath, ids)])
        elif isinstance(side, Run):
            yield side._record
        elif isinstance(side, Comparison):
            if isinstance(side._source, Record):
                yield side._source
            else:
                yield from (run for group in side._source.groups for run in group.runs)
        elif isinstance(side, list | tuple) and side:
            for member in side:
                yield from self._members(member, lost)
        else:
            raise PerfnbError(
                f"{side!r:.40} is not a run; give a Run, a Comparison, a name or an id, or a list "
                "of those."
            )

    def _summary(self, member: _Member) -> RunSummary:
        if isinstance(member, Path):
            if member not in self._summaries or self._summaries[member].status == "running":
                self._summaries[member] = summarize(format.read_record(member))
            return self._summaries[member]
        return summarize(member) if isinstance(member, Record) else member


def _apart(sides: list[list[RunSummary]]) -> list[list[RunSummary]]:
    """Keep a run that is in two groups only in the smaller, so that `compare NAME last` works."""
    taken: set[str] = set()
    for side in sorted(sides, key=len):
        first = side[0]
        side[:] = [run for run in side if run.id not in taken]
        if not side:
            raise PerfnbError(
                f"Run {first.id} ({first.name!r}) is on two sides; compare it with another run."
            )
        taken.update(run.id for run in side)
    return sides
