"""`launch`, `sync` and `transfer`: the host leaves the GPU idle.

Each rule has one cause of idle time to itself. An imported trace has no stack samples, so its
`input` and `stall` come from here too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from perfnb.analysis.findings import device_waits
from perfnb.analysis.findings.source_line import SourceLine
from perfnb.analysis.findings.sync import keep_on_device
from perfnb.analysis.findings.traced import Traced
from perfnb.records.diagnosis import Finding, Stack

MIN_SHARE, MIN_INPUT_SHARE = 0.05, 0.1
MIN_HOST_SHARE = 0.15
"""For launches and other host code, which the profiler itself slows down."""
MIN_STEP_SECONDS = 0.0015
"""Less than this a step, and workers or a thread would cost more than they save."""
_FIRST_WORKERS = 4

_LARGER_BATCH = """
# A larger batch gives each launch more work. It changes the result, so retune the learning rate."""
_AHEAD = """
import perfnb

YOUR_LOADER = perfnb.prefetch(YOUR_LOADER, device="cuda")  # copies on a stream of its own
# Or send less: keep images as uint8 until they are on the GPU."""
_MORE_WORKERS = """
# The loader has workers already. Give it more, up to one for each core, or make each sample
# cheaper to load. Profiling the job itself with perfnb names the slow line."""
_LOOK_CLOSER = """
# Profiling the job itself with perfnb names the slow line.
# So does tracing with with_stack=True."""


def launch(traced: Traced) -> Iterator[Finding]:
    summary, idle = traced.summary, traced.idle.get("launch", 0.0)
    if not traced.reaches(idle, MIN_HOST_SHARE) or not summary.launches:
        return
    count = f"{summary.launches / max(1, summary.steps):,.0f}"
    what = (
        f"The host cannot keep the GPU fed. Its {count} launches{' a step' * bool(summary.steps)} "
        f"give the GPU {1e6 * summary.work / summary.launches:,.0f} µs of work each, "
        f"and the GPU idles {traced.each(idle)} between them"
    )
    speedups: dict[str, Any] = {}
    if 4 * summary.optimizer_launches > summary.launches:
        speedups["fused"] = True
    if not summary.has_graphs:
        speedups["compile"] = "cuda-graphs"
    yield traced.finding("launch", "kernel launches", idle, what, _LARGER_BATCH, **speedups)


def sync(traced: Traced) -> Iterator[Finding]:
    idle = traced.idle.get("sync", 0.0)
    if traced.reaches(idle, MIN_SHARE):
        where, stacks = _place(traced, "sync", device_waits.reads_back)
        what = (
            f"The host waits for the GPU in {where}. That empties the GPU's queue, and the GPU "
            f"then idles {traced.each(idle)}"
        )
        fix = keep_on_device(SourceLine(stacks) if stacks else None)
        yield traced.finding("sync", where, idle, what, fix)


def transfer(traced: Traced) -> Iterator[Finding]:
    summary, idle = traced.summary, traced.idle.get("transfer", 0.0)
    copying = summary.parts.get("upload", 0.0)
    saves = idle + min(copying, summary.slack)
    if not traced.reaches(saves, MIN_SHARE):
        return
    where, _ = _place(traced, "transfer", device_waits.copies)
    blocks = summary.is_pageable or idle > copying
    size = summary.upload_bytes / max(1, summary.steps) / 1e6
    what = (
        f"{'Blocking copies' if blocks else 'Copies'} to the GPU"
        + f", in {where}," * blocks
        + f" keep it from computing for {traced.each(idle + copying)}"
        + f", to move {size:,.3g} MB" * (0.01 <= size < 1000)
        + " from memory that is not pinned" * (summary.is_pageable and 0.01 <= size < 1000)
    )
    seconds = idle + copying
    if blocks:
        yield traced.finding("transfer", where, seconds, what, "", saves, pin_memory=True)
    elif traced.evidence.record.kind == "train":
        yield traced.finding("transfer", where, seconds, what, "", saves, prefetch=2)
    else:
        yield traced.finding("transfer", where, seconds, what, _AHEAD, saves)


def loading(traced: Traced) -> Iterator[Finding]:
    summary, waited = traced.summary, traced.evidence.record.seconds["data"]
    lost = traced.idle["input"] if summary.gpus else waited
    if not traced.reaches(lost, MIN_INPUT_SHARE) or waited < MIN_STEP_SECONDS * summary.steps:
        return
    what = f"The loop waits {traced.each(waited)} for its DataLoader"
    if summary.gpus:
        what += f", and the GPU idles {traced.each(lost)} meanwhile"
    if summary.has_workers:
        yield traced.finding("input", "DataLoader", lost, what, _MORE_WORKERS)
    else:
        yield traced.finding("input", "DataLoader", lost, what, workers=_FIRST_WORKERS)


def other_code(traced: Traced) -> Iterator[Finding]:
    idle = traced.idle.get("other", 0.0)
    if traced.reaches(idle, MIN_HOST_SHARE) and idle >= MIN_STEP_SECONDS * traced.summary.steps:
        place = traced.summary.places.get("other")
        what = f"The GPU idles {traced.each(idle)} while the host launches nothing"
        what += f", mostly in {place}" if place else ""
        yield traced.finding("stall", place or "host code", idle, what, _LOOK_CLOSER)


def _place(traced: Traced, cause: str, matches: Callable[[Stack], bool]) -> tuple[str, list[Stack]]:
    """The user's line if samples caught the host waiting there, or else the trace's operator."""
    evidence = traced.evidence
    stacks = list(filter(matches, evidence.stacks("data", "forward", "optimizer", "other")))
    if groups := evidence.sites.group(stacks):
        return groups[0][1], groups[0][2]
    return traced.summary.places.get(cause) or "several places", []
