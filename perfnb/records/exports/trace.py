"""A run as Chrome trace JSON: a process for each rank, and a track for each thread."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from perfnb.errors import PerfnbError
from perfnb.records.exports.placement import Placement, Stretch
from perfnb.records.record import STEP_PHASES, Record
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
_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

Event = dict[str, Any]
Slice = tuple[int, int, str]  # start and end in microseconds, and name


def encode(record: Record) -> Iterator[str]:
    """Return the JSON in pieces. A run with nothing to trace is refused at once."""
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
            yield self._event("i", "waited for other ranks, in all", 0, s="p", args=waits)
        gauges, points = record.gauges.read(), logged.metric_points()
        for name in record.gauges.columns[2:]:
            yield from self._counter(name, placement.opening + gauges["time"], gauges[name])
        for code, name in enumerate(logged.metric_names):
            mine = (points["name"] == code) & (points["step"] < len(placement.ends))
            times = placement.ends[points["step"][mine].astype(np.intp)]
            yield from self._counter(name, times, points["value"][mine])

    def _metadata(self, kind: str, **args: Any) -> Event:
        return {"ph": "M", "name": kind, "pid": self._pid, "tid": self._tid, "args": args}

    def _event(self, kind: str, name: str, at: int, **more: Any) -> Event:
        place = {"pid": self._pid, "tid": self._tid, "ts": self._offset + at}
        return {"ph": kind, "name": name, **place, **more}

    def _new_track(self, name: str) -> Iterator[Event]:
        """Start a track. The slices that follow go on it."""
        self._tid = next(self._tracks)
        yield self._metadata("thread_name", name=name)
        yield self._metadata("thread_sort_index", sort_index=self._tid)

    def _stretch(self, stretch: Stretch, **args: Any) -> Event:
        first, last, sums = stretch.first, stretch.last, stretch.sums
        args["samples"] = int(sums["samples"])
        args |= {f"{name}_ms": round(1e3 * sums[name], 3) for name in ("wall", *STEP_PHASES)}
        if last > first:
            args["slowest_step"] = stretch.slowest
        name = f"steps {first} to {last}" if last > first else f"step {first}"
        began, ended = round(stretch.start * 1e6), round(stretch.end * 1e6)
        return self._event("X", name, began, dur=ended - began, args=args)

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
                began, at = round(at * 1e6), min(stretch.end, at + stretch.sums[phase])
                if (length := round(at * 1e6) - began) > 0:
                    yield self._event("X", phase, began, dur=length, cat="sums")

    def _threads(self, record: Record) -> Iterator[Event]:
        threads: dict[str, list[Slice]] = {TRAINING: []}
        for thread, name, start, seconds in record.spans[:]:
            if (thread, name) != (TRAINING, STEP_END):
                threads.setdefault(thread, []).append((*microseconds(start, seconds), name))
        own = len(threads[TRAINING])
        others = sum(map(len, threads.values())) - own
        on_device = record.environment.get("device", "cpu") != "cpu" and record.kind != "trace"
        for thread in sorted(threads, key=lambda thread: (thread != TRAINING, thread)):
            title = f"{thread} (on the device)" if thread == TRAINING and on_device else thread
            is_cut = own >= MAX_TRAINING_SPANS if thread == TRAINING else others >= MAX_OTHER_SPANS
            for number, lane in enumerate(_lanes(threads[thread]), 1):
                yield from self._new_track(title if number == 1 else f"{title} ({number})")
                yield from (self._event("X", name, at, dur=end - at) for at, end, name in lane)
                if is_cut:  # or the blank that follows would look like idleness
                    last = max(ended for _, ended, _ in lane)
                    yield self._event("i", "not recorded from here on", last, s="t", args={})

    def _counter(self, name: str, times: Floats, values: Floats) -> Iterator[Event]:
        """Yield a series. A long one is thinned to the lowest and highest point of each part."""
        known = np.flatnonzero(np.isfinite(values))
        if len(known) > _MAX_POINTS:
            parts = np.array_split(known, _MAX_POINTS // 2)
            extremes = [(p[values[p].argmin()], p[values[p].argmax()]) for p in parts]
            known = np.union1d(extremes, known[[0, -1]])
        for time, value in zip(times[known].tolist(), values[known].tolist(), strict=True):
            at = self._offset + round(time * 1e6)
            yield {"ph": "C", "name": name, "pid": self._pid, "ts": at, "args": {"value": value}}


def _lanes(spans: list[Slice]) -> list[list[Slice]]:
    """Split spans into lanes in which they nest, since two threads of one name may overlap."""
    lanes: list[tuple[list[Slice], list[Slice]]] = []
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
