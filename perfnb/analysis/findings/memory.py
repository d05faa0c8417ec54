"""`page-faults` and `memory-growth`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from perfnb.analysis.findings.evidence import Evidence
from perfnb.records.diagnosis import Finding
from perfnb.records.record import STEP_COLUMNS

MIN_FAULT_SHARE = 0.15
MIN_FAULTS = 2000
"""A step."""
MIN_GROWTH_BYTES, MIN_GROWTH_NODES = 1000, 3
MIN_UNNAMED_BYTES, MIN_MEASURED_BYTES = 100e6, 10e6
_MAX_FAULT_SECONDS = 5e-6
"""System time that is more than this for each fault has another cause."""
_PAGE = 4096

_RETAIN = "with perfnb.retain_heap():\n    ...  # the loop"
_DETACH = (
    "# Detach each tensor that goes into {name}, unless a later backward pass needs its graph.\n"
)
_KEEP_LESS = """\
# If only a summary of {name} is read, keep that in its place, such as a running sum.
# If all of it is needed, make sure that it fits in memory, or write it to disk as it comes."""


def _fault_seconds(evidence: Evidence) -> float:
    """Threads fault side by side, so the training thread's own system time is what delays it."""
    thread = evidence.facts["thread"]
    return float(min(thread["system"], thread["faults"] * _MAX_FAULT_SECONDS, evidence.loop))


def _part_from(evidence: Evidence, step_bytes: float) -> float:
    """The share of the faults that this much new memory a step explains."""
    return min(1.0, step_bytes / _PAGE * evidence.steps / max(1, evidence.facts["faults"]))


def page_faults(evidence: Evidence) -> Iterator[Finding]:
    if evidence.facts["beats"] < 2:  # there is no loop that could use its memory again
        return
    kept = max(
        sum(entry["bytes"] for entry in evidence.facts["growth"]), _resident_growth(evidence)
    )
    again = 1 - _part_from(evidence, kept)
    seconds, each = (
        again * _fault_seconds(evidence),
        again * evidence.facts["faults"] / evidence.steps,
    )
    if seconds < MIN_FAULT_SHARE * evidence.loop or each < MIN_FAULTS:
        return
    worst = max(evidence.record.modules, key=lambda row: row["faults"], default=None)
    where = worst["path"] if worst and worst["faults"] else "the heap"
    what = (
        f"Each step takes {float(f'{each:.2g}'):,.0f} page faults, as freed tensors go back to the "
        "system" + ("" if where == "the heap" else f", most of them in `{where}`")
    )
    if evidence.in_train and evidence.record.config.get("cache"):
        return  # the heap is retained already, as far as memory allows
    fix = "perfnb.train(..., cache=True)  # without plain" if evidence.in_train else _RETAIN
    yield evidence.finding("page-faults", where, seconds, what, fix)


def growth(evidence: Evidence) -> Iterator[Finding]:
    named = [
        entry
        for entry in evidence.facts["growth"]
        if entry["bytes"] >= MIN_GROWTH_BYTES or entry["nodes"] >= MIN_GROWTH_NODES
    ]
    for entry in sorted(named, key=lambda entry: -entry["bytes"])[:3]:
        name, nodes = entry["name"], entry["nodes"]
        graph = f"{nodes:,.0f} autograd nodes"
        if entry["kind"] == "sum":
            what = f"`{name}` keeps {graph} more each step"
            fix = (
                f"{name} = {name}.detach()  # after the optimizer's step; the value stays the same"
            )
        else:
            what = f"`{name}` grows by {_size(entry['bytes'])} a step"
            what += f", and keeps {graph} with it" * (nodes >= MIN_GROWTH_NODES)
            fix = (_DETACH * (nodes >= MIN_GROWTH_NODES) + _KEEP_LESS).format(name=name)
        step_bytes = entry["bytes"]
        if nodes >= MIN_GROWTH_NODES:  # what a graph holds cannot be weighed from Python
            step_bytes = max(step_bytes, _resident_growth(evidence, MIN_MEASURED_BYTES))
            if step_bytes == entry["bytes"]:
                yield replace(_leak(evidence, name, step_bytes, what, fix), message=f"{what}.")
                continue
            what += f". The process grows by {_size(step_bytes)} a step"
        yield _leak(evidence, name, step_bytes, what, fix)
    if not named and (step_bytes := _resident_growth(evidence)):
        what = f"The process grows by {_size(step_bytes)} a step, and no variable in view does"
        fix = "import tracemalloc\ntracemalloc.start()  # then compare two take_snapshot()s"
        yield _leak(evidence, "the process", step_bytes, what, fix)


def _leak(evidence: Evidence, where: str, step_bytes: float, what: str, fix: str) -> Finding:
    """Its share is only that of faulting the memory in. The harm comes when memory runs out."""
    seconds = _part_from(evidence, step_bytes) * _fault_seconds(evidence)
    found = evidence.finding("memory-growth", where, seconds, what, fix)
    hourly = step_bytes * evidence.steps * 3600 / max(evidence.loop, 1e-9)
    return replace(
        found, message=f"{what}: {_size(hourly)} an hour." if hourly > 1e8 else f"{what}."
    )


def _resident_growth(evidence: Evidence, least: float = MIN_UNNAMED_BYTES) -> float:
    """Bytes a step, if each fifth of the run added its part and the total is `least`."""
    gauges = evidence.record.gauges.read()
    running = (gauges["step"] > 0) & ~np.isnan(gauges["memory_bytes"])
    steps, sizes = gauges["step"][running], gauges["memory_bytes"][running]
    if len(steps) < 10 or steps[-1] - steps[0] < 20:
        return 0.0
    sizes = sizes - steps * 16 * len(STEP_COLUMNS)  # the record's own rows, with room to spare
    floors = np.array([part.min() for part in np.array_split(sizes, 5)])
    starts = [part[0] for part in np.array_split(steps, 5)]
    total = floors[-1] - floors[0]
    if total < least or np.diff(floors).min() < total / 8 or starts[-1] == starts[0]:
        return 0.0
    return float(total / (starts[-1] - starts[0]))


def _size(nbytes: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= 0.9995 * unit:
            return f"{float(f'{nbytes / unit:.3g}'):,g} {name}"
    return f"{nbytes:.0f} bytes"
