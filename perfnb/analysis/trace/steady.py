"""Carries a live run's few traced steps over to its other steps.

Tracing distorts the host but not the kernels. It slows every launch, and while it starts, the
DataLoader's workers fill their queue. So the trace gives the GPU's work in a step, and the steps
that were not traced give the length of a step and its wait for data.
"""

from __future__ import annotations

from dataclasses import replace

from perfnb.records.record import Record
from perfnb.records.trace_summary import BUSY, TraceSummary

MIN_STEADY_STEPS = 3


def scaled_to_run(traced: TraceSummary, record: Record) -> TraceSummary:
    """The summary that the same number of the run's steady steps would have had."""
    traced = replace(traced, peak_memory_bytes=record.gpu_figures().get("peak_memory_bytes"))
    unsteady = record.unsteady_steps()
    count = len(record.steps) - len(unsteady)
    if count < MIN_STEADY_STEPS or not (traced.steps and traced.busy):
        return traced
    totals, left_out = record.steps.totals(), record.steps.pick(unsteady)
    window, data = (
        max(0.0, totals[column] - float(left_out[column].sum())) / count * traced.steps
        for column in ("wall", "data")
    )
    if not window:
        return traced
    busy = min(window, traced.work)
    growth = busy / traced.busy
    parts = {name: seconds * growth for name, seconds in traced.parts.items()}
    # `train` copies each batch in its data phase, and that time is not idle.
    uploading = parts.get("upload", 0.0) if record.kind == "train" else 0.0
    idle = traced.idle | {"input": min(window - busy, max(0.0, data - uploading))}
    # A trace cannot see loading that has no DataLoader, and books it under these two.
    take(idle, ("other", "sync"), idle["input"] - traced.idle["input"])
    excess = sum(idle.values()) - (window - busy)
    take(idle, ("launch", "other", "sync", "transfer", "queued"), excess)
    idle["other"] += max(0.0, -excess)
    # A GPU that never idles without the profiler is the limit, however slow the traced host was.
    slack = busy if busy >= BUSY * window else traced.slack
    return replace(
        traced,
        window=window,
        gpus={gpu: min(1.0, s * growth * traced.window / window) for gpu, s in traced.gpus.items()},
        busy=busy,
        idle=idle,
        slack=min(busy, slack),
        parts=parts,
        communication=traced.communication * growth,
    )


def take(idle: dict[str, float], causes: tuple[str, ...], seconds: float) -> None:
    """Subtract `seconds` from the causes, emptying each before the next."""
    for cause in causes:
        taken = min(idle[cause], max(0.0, seconds))
        idle[cause] -= taken
        seconds -= taken
