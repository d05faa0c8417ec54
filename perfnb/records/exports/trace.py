"""A run as Chrome trace JSON: a process for each rank, and a track for each thread."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from perfnb.errors import PerfnbError
from perfnb.records.exports.placement import Placement, Stretch
from perfnb.records.record import GAUGE_COLUMNS, STEP_PHASES, Record
from perfnb.records.rows import Floats
from perfnb.records.spans import (
    MAX_OTHER_SPANS,
    MAX_TRAINING_SPANS,
    STEP_END,
    TRAINING,
    microseconds,
)
from perfnb.records.user_files import CHECKSUM

STEPS = "steps"
SUMS = "steps from sums (times approximate)"
_MAX_POINTS = 2000
_SUMS_NOTE = (
    "Only each step's sum by phase was kept. Lengths are measured; the phases are laid end to end "
    "in a fixed order, so their places are not."
)

Event = dict[str, Any]


def encode(record: Record) -> Iterator[str]:
    ranks = record.ranks or [record]
    if not any(rank.steps or rank.spans for rank in ranks):
        raise PerfnbError(f"Run {record.id} has no steps to trace; export it as html or csv.")
    return _pieces(record, ranks)


def _pieces(record: Record, ranks: list[Record]) -> Iterator[str]:
    zero = min(rank.started for rank in ranks)
    about = {"generator": "perfnb", "id": record.id, "name": record.name}
    about |= {"started": zero.isoformat(), "checksum": CHECKSUM}
    yield f'{{"otherData":{_json(about)},"displayTimeUnit":"ms","traceEvents":['
    separator, tracks = "\n", itertools.count(len(ranks) + 1)
    for number, rank in enumerate(ranks):
        process = _Process(number, (rank.started - zero).total_seconds(), tracks)
        title = f"rank {number} of {record.name}" if record.ranks else record.name
        # The run's own metrics are those of all ranks together.
        for event in process.events(title, rank, rank if number or not record.metrics else record):
            yield separator + _json(event)
            separator = ",\n"
    yield "\n]}\n"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class _Process:
    def __init__(self, rank: int, offset: float, tracks: Iterator[int]) -> None:
        self._pid = self._tid = rank + 1  # 0 means the system to Perfetto
        self._offset = round(offset * 1e6)
        self._tracks = tracks

    def events(self, title: str, record: Record, logged: Record) -> Iterator[Event]:
        yield self._metadata("process_name", name=title)
        yield self._metadata("process_sort_index", sort_index=self._pid)
        placement = Placement(record)
        yield from self._steps(placement)
        yield from self._threads(record)
        if record.waits:
            waits = {f"{phase}_ms": 1e3 * seconds for phase, seconds in record.waits.items()}
            yield self._mark("waited for other ranks, in all", 0, "p", waits)
        yield from self._gauges(record, placement.opening)
        yield from self._metrics(logged, placement.ends)

    def _metadata(self, kind: str, **args: Any) -> Event:
        return {"ph": "M", "name": kind, "pid": self._pid, "tid": self._tid, "args": args}

    def _new_track(self, name: str) -> Iterator[Event]:
        """The slices that follow are on it."""
        self._tid = next(self._tracks)
        yield self._metadata("thread_name", name=name)
        yield self._metadata("thread_sort_index", sort_index=self._tid)

    def _slice(self, name: str, began: int, ended: int, **more: Any) -> Event:
        place = {"pid": self._pid, "tid": self._tid, "ts": self._offset + began}
        return {"ph": "X", "name": name, **place, "dur": ended - began, **more}

    def _stretch(self, stretch: Stretch, **args: Any) -> Event:
        first, last, sums = stretch.first, stretch.last, stretch.sums
        args["samples"] = int(sums["samples"])
        args |= {f"{name}_ms": round(1e3 * sums[name], 3) for name in ("wall", *STEP_PHASES)}
        if last > first:
            args["slowest_step"] = stretch.slowest
        name = f"steps {first} to {last}" if last > first else f"step {first}"
        return self._slice(name, round(stretch.start * 1e6), round(stretch.end * 1e6), args=args)

    def _steps(self, placement: Placement) -> Iterator[Event]:
        if placement.exact:
            yield from self._new_track(STEPS)
            yield from map(self._stretch, placement.exact)
        if placement.summed:
            yield from self._new_track(SUMS)
        for stretch in placement.summed:
            yield self._stretch(stretch, note=_SUMS_NOTE) | {"cat": "sums"}
            at = stretch.start
            for phase in STEP_PHASES:
                began, at = at, min(stretch.end, at + stretch.sums[phase])
                if round(at * 1e6) > round(began * 1e6):
                    yield self._slice(phase, round(began * 1e6), round(at * 1e6), cat="sums")

    def _threads(self, record: Record) -> Iterator[Event]:
        threads: dict[str, list[tuple[int, int, str]]] = {TRAINING: []}
        for thread, name, start, seconds in record.spans[:]:
            if (thread, name) != (TRAINING, STEP_END):
                threads.setdefault(thread, []).append((*microseconds(start, seconds), name))
        own = len(threads[TRAINING])
        others = sum(map(len, threads.values())) - own
        on_device = record.environment.get("device", "cpu") != "cpu"
        for thread in sorted(threads, key=lambda thread: (thread != TRAINING, thread)):
            title = f"{thread} (on the device)" if thread == TRAINING and on_device else thread
            is_cut = own >= MAX_TRAINING_SPANS if thread == TRAINING else others >= MAX_OTHER_SPANS
            for number, lane in enumerate(_lanes(threads[thread]), 1):
                yield from self._new_track(title if number == 1 else f"{title} ({number})")
                yield from (self._slice(name, began, ended) for began, ended, name in lane)
                if is_cut:  # or the blank that follows would look like idleness
                    yield self._mark("not recorded from here on", max(s[1] for s in lane), "t", {})

    def _mark(self, name: str, at: int, scope: str, args: dict[str, float]) -> Event:
        place = {"pid": self._pid, "tid": self._tid, "ts": self._offset + at}
        return {"ph": "i", "s": scope, "name": name, **place, "args": args}

    def _gauges(self, record: Record, opening: float) -> Iterator[Event]:
        gauges = record.gauges.read()
        for name in GAUGE_COLUMNS[2:]:
            yield from self._counter(name, opening + gauges["time"], gauges[name])

    def _metrics(self, record: Record, ends: Floats) -> Iterator[Event]:
        rows = record.metrics.read()
        for code, name in enumerate(record.metric_names):
            mine = (rows["name"] == code) & (rows["step"] < len(ends))
            if (windowed := mine & (rows["whole_phase"] == 0)).any():
                mine = windowed
            times = ends[rows["step"][mine].astype(np.intp)]
            yield from self._counter(name, times, rows["value"][mine])

    def _counter(self, name: str, times: Floats, values: Floats) -> Iterator[Event]:
        """Of a long series, the lowest and the highest point of each stretch."""
        known = np.flatnonzero(np.isfinite(values))
        if len(known) > _MAX_POINTS:
            parts = np.array_split(known, _MAX_POINTS // 2)
            extremes = [(p[values[p].argmin()], p[values[p].argmax()]) for p in parts]
            known = np.union1d(extremes, known[[0, -1]])
        for time, value in zip(times[known].tolist(), values[known].tolist(), strict=True):
            at = self._offset + round(time * 1e6)
            yield {"ph": "C", "name": name, "pid": self._pid, "ts": at, "args": {"value": value}}


def _lanes(spans: list[tuple[int, int, str]]) -> list[list[tuple[int, int, str]]]:
    """A track's slices must nest. Two threads of one name may overlap, and then get a lane each."""
    lanes: list[tuple[list[tuple[int, int, str]], list[tuple[int, int, str]]]] = []
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        began, ended, name = span
        if ended <= began:
            continue
        for lane, around in lanes:
            while around and around[-1][1] <= began:
                around.pop()
            if not around or (ended <= around[-1][1] and name != around[-1][2]):
                lane.append(span)
                around.append(span)
                break
        else:
            lanes.append(([span], [span]))
    return [lane for lane, _ in lanes]
