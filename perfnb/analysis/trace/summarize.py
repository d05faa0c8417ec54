"""From a trace's events to its TraceSummary."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import or_
from statistics import fmean
from typing import Any

import numpy as np

from perfnb.analysis.trace import host_code, idle, kernels
from perfnb.analysis.trace.intervals import Intervals
from perfnb.analysis.trace.steps import Steps
from perfnb.records.imports.kineto import Kind, Trace
from perfnb.records.trace_summary import IDLE_CAUSES, TraceSummary

MIN_GPU_USE = 0.05
"""A GPU that ran less than this share of the busiest one's time takes no part in the training."""
PICTURE_COLUMNS, PICTURE_STEPS, PICTURE_GPUS = 480, 6, 4


def summarize(trace: Trace, steps: Steps) -> TraceSummary:
    window = steps.window
    summary = TraceSummary(steps=steps.count, window=window.seconds)
    if trace.named(steps.host, r"^enumerate\(DataLoader\)").any():
        summary.has_workers = bool(trace.named(steps.host, "#_MultiProcessing").any())
    calls = idle.find_calls(trace, steps)
    blocked = {cause: window & Intervals.of(events) for cause, events in calls.waits.items()}
    waiting = blocked["sync"] | blocked["transfer"]
    lanes = {"host": {phase: spans - waiting for phase, spans in steps.phases.items()}}
    lanes["host"]["waiting"] = waiting
    if gpus := gpus_in_use(trace, window):
        causes = {gpu: idle.idle_by_cause(trace, steps, calls, gpu) for gpu in gpus}
        summary.idle = _mean(
            {c: spans[c].seconds for c in IDLE_CAUSES} for spans in causes.values()
        )
        summary.waits = {cause: spans.seconds for cause, spans in blocked.items()}
        unexplained = reduce(or_, (spans["other"] for spans in causes.values()))
        for cause, spans in {**blocked, "other": unexplained}.items():
            summary.places[cause] = host_code.place(trace, steps.host, spans)
        _add_work(summary, trace, steps, calls, gpus)
        for gpu in gpus[:PICTURE_GPUS]:
            label = f"GPU {gpu}" if len(gpus) > 1 else "GPU"
            lanes[label] = _activities(trace, steps, calls, gpu)
            lanes[f"{label} idle"] = {cause: causes[gpu][cause] for cause in IDLE_CAUSES}
    summary.picture = _picture(steps, lanes)
    return summary


def gpus_in_use(trace: Trace, window: Intervals) -> list[int]:
    device = trace.device
    busy = {
        gpu: (window & Intervals.of(device[device["track"] == gpu])).seconds
        for gpu in np.unique(device["track"]).tolist()
    }
    return [gpu for gpu, seconds in busy.items() if seconds >= MIN_GPU_USE * max(busy.values())]


def _mean(figures: Iterable[dict[str, float]]) -> dict[str, float]:
    rows = list(figures)
    return {key: fmean(row[key] for row in rows) for key in rows[0]}


def _add_work(
    summary: TraceSummary, trace: Trace, steps: Steps, calls: idle.Calls, gpus: list[int]
) -> None:
    window, device = steps.window, trace.device
    summary.hardware = _hardware(trace, gpus[0])
    began = np.where(np.isnan(calls.launched_at), device["start"], calls.launched_at)
    is_ours = window.contains(began) & np.isin(device["track"], gpus)
    figures, parts = [], []
    for gpu in gpus:
        on_gpu = device["track"] == gpu
        work = device[on_gpu]
        busy = window & Intervals.of(work)
        launched = Intervals.of(device[on_gpu & is_ours]).seconds
        collectives = window & Intervals.of(work[trace.named(work, kernels.COLLECTIVE)])
        summary.gpus[str(gpu)] = busy.seconds / window.seconds
        slack = idle.held_up(calls, busy) + max(0.0, launched - busy.seconds)
        figures.append(
            {"busy": busy.seconds, "work": launched, "slack": slack, "all": collectives.seconds}
        )
        sms = summary.hardware.get("multiprocessors")
        parts.append(kernels.busy_parts(trace, work, window, sms))
    summary.busy, summary.work, summary.slack, summary.communication = _mean(figures).values()
    summary.parts = _mean(parts)
    summary.kernels = kernels.longest(
        trace, device[np.isin(device["track"], gpus)], window, len(gpus)
    )
    uploads = kernels.uploads(trace, device[is_ours])
    seconds = uploads["end"] - uploads["start"]
    summary.upload_bytes = float(uploads["size"].sum())
    summary.is_pageable = bool(seconds[~trace.named(uploads, "Pinned")].sum() > seconds.sum() / 2)
    launches = calls.launches[window.contains(calls.launches["start"])]
    ours = device[is_ours & (device["kind"] == Kind.KERNEL)]
    graphs = launches["correlation"][trace.named(launches, "GraphLaunch")]
    summary.launches, summary.kernel_count = len(launches), len(ours)
    summary.has_graphs = bool(2 * np.isin(ours["correlation"], graphs).sum() > len(ours))
    summary.optimizer_launches = int(steps.phases["optimizer"].contains(launches["start"]).sum())
    peaks = [trace.peak_memory[gpu] for gpu in gpus if gpu in trace.peak_memory]
    summary.peak_memory_bytes = max(peaks, default=None)


def _hardware(trace: Trace, gpu: int) -> dict[str, Any]:
    properties = trace.properties.get(gpu, {})
    stated = {
        "capability": properties.get("computeMajor"),
        "multiprocessors": properties.get("numSms"),
        "memory_bytes": properties.get("totalGlobalMem"),
        "world_size": trace.distributed.get("world_size"),
    }
    known: dict[str, Any] = {k: v for k, v in stated.items() if type(v) is int and 0 < v < 2**53}
    calls = trace.host[trace.host["kind"] == Kind.RUNTIME]
    return known | {"is_amd": bool(trace.named(calls, "^hip").any())}


def _activities(trace: Trace, steps: Steps, calls: idle.Calls, gpu: int) -> dict[str, Intervals]:
    """A GPU's kernels by the phase that launched them, then the exchanges and copies in between."""
    device = trace.device
    on_gpu, is_collective = device["track"] == gpu, trace.named(device, kernels.COLLECTIVE)
    is_copy = trace.named(device, f"{idle.UPLOAD}|{idle.DOWNLOAD}") & (device["kind"] == Kind.COPY)
    computes = ~is_collective & ~is_copy
    groups = {
        phase: computes & steps.phases[phase].contains(calls.launched_at)
        for phase in ("forward", "backward", "optimizer")
    }
    groups |= {"other": computes, "communication": is_collective, "copy": is_copy}
    found, taken = {}, Intervals()
    for activity, chosen in groups.items():
        found[activity] = Intervals.of(device[on_gpu & chosen]) - taken
        taken |= found[activity]
    return found


def _picture(steps: Steps, lanes: dict[str, dict[str, Intervals]]) -> dict[str, Any]:
    edges = steps.edges[: PICTURE_STEPS + 1]
    columns = np.linspace(edges[0], edges[-1], PICTURE_COLUMNS + 1)
    width = columns[1] - columns[0]
    drawn: dict[str, dict[str, list[int]]] = {}
    for lane, activities in lanes.items():
        for activity, spans in activities.items():
            percent = np.rint(100 * spans.within(columns[:-1], columns[1:]) / width).astype(int)
            if percent.any():
                drawn.setdefault(lane, {})[activity] = percent.tolist()
    offsets = (edges - edges[0]).tolist()
    return {"seconds": offsets[-1], "edges": offsets if steps.source else [], "lanes": drawn}
