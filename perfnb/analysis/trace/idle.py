"""Explains each moment in which a GPU was idle by what the host was doing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from perfnb.analysis.trace.intervals import Intervals
from perfnb.analysis.trace.steps import Steps
from perfnb.records.imports.kineto import Events, Kind, Trace
from perfnb.records.rows import Floats

MAX_LAUNCH_GAP = 0.001
"""Between launches that are closer together than this, the host counts as launching."""
UPLOAD, DOWNLOAD = r"HtoD|H2D|M2D|HostToDevice", r"DtoH|D2H|D2M|DeviceToHost"
_BLOCKS = r"Synchronize|^(cuda|hip)Free$"
_LAUNCHES = r"Launch|Memcpy|Memset"
_USUAL_LAUNCH = 20e-6
"""A launch call that takes much longer than usual, on a busy GPU, has found the queue full."""


@dataclass
class Calls:
    """The training threads' calls into CUDA."""

    launches: Events
    waits: dict[str, Events]
    """The calls that block: in a `transfer` to the GPU, or in any other `sync`."""
    launched_at: Floats
    """For each of the trace's GPU events, when its launch call began. It is -inf if that was
    before the trace, and NaN if it is unknown."""


def find_calls(trace: Trace, steps: Steps) -> Calls:
    calls = steps.host[steps.host["kind"] == Kind.RUNTIME]
    work = trace.device[trace.device["correlation"] >= 0]
    is_launch = np.isin(calls["correlation"], work["correlation"]) | trace.named(calls, _LAUNCHES)
    is_upload, is_download = (
        np.isin(calls["correlation"], work["correlation"][trace.named(work, direction)])
        & trace.named(calls, "(?i)memcpy")
        for direction in (UPLOAD, DOWNLOAD)
    )
    blocks = trace.named(calls, _BLOCKS)
    # A blocking `.to(device)` is a copy, and then at once a wait for the stream.
    follows_upload = np.zeros(len(calls), bool)
    is_stream_wait = trace.named(calls, "StreamSynchronize")
    for thread in np.unique(calls["track"]):
        own = np.flatnonzero((calls["track"] == thread) & (is_launch | blocks))
        follows_upload[own[1:]] = is_upload[own[:-1]] & is_stream_wait[own[1:]]
    # A copy from or to pinned memory is only queued, unless the call itself waits for it.
    pinned = work["correlation"][trace.named(work, "Pinned")]
    only_queues = np.isin(calls["correlation"], pinned) & trace.named(calls, "Async")
    waits = {
        "transfer": calls[(is_upload & ~only_queues) | follows_upload],
        "sync": calls[(is_download & ~only_queues) | (blocks & ~follows_upload)],
    }
    return Calls(calls[is_launch], waits, _launch_times(trace))


def _launch_times(trace: Trace) -> Floats:
    calls = trace.host[(trace.host["kind"] == Kind.RUNTIME) & (trace.host["correlation"] >= 0)]
    wanted = trace.device["correlation"]
    if not len(calls):
        return np.full(len(wanted), np.nan)
    calls = calls[np.argsort(calls["correlation"], kind="stable")]
    found = calls[np.minimum(np.searchsorted(calls["correlation"], wanted), len(calls) - 1)]
    times = np.where(found["correlation"] == wanted, found["start"], np.nan)
    return np.where((wanted >= 0) & (wanted < calls["correlation"][0]), -np.inf, times)


def idle_by_cause(trace: Trace, steps: Steps, calls: Calls, gpu: int) -> dict[str, Intervals]:
    """The causes do not overlap, and together they are all of the GPU's idle time."""
    on_gpu = trace.device["track"] == gpu
    busy = Intervals.of(trace.device[on_gpu])
    idle = steps.window - busy
    queued = _queued(idle, trace.device["start"][on_gpu], calls.launched_at[on_gpu], calls.launches)
    blocked = {cause: Intervals.of(events) for cause, events in calls.waits.items()}
    # The time of an upload itself is counted with the GPU's work, and must not be counted again.
    working = Intervals.of(trace.device[on_gpu & ~trace.named(trace.device, UPLOAD)])
    drained = _drained(idle - queued, working, blocked, np.diff(steps.edges).mean())
    launches = Intervals.of(calls.launches)
    after, until = launches.ends[:-1], launches.starts[1:]
    is_short = until - after < MAX_LAUNCH_GAP
    # A launch call of milliseconds on an idle GPU is loading a kernel, and is no dispatch cost.
    is_quick = launches.ends - launches.starts < MAX_LAUNCH_GAP
    launching = Intervals(after[is_short], until[is_short])
    launching |= Intervals(launches.starts[is_quick], launches.ends[is_quick])
    causes = {}
    for cause, spans in (
        ("queued", queued),
        ("input", steps.phases["data"]),
        ("transfer", blocked["transfer"] | drained["transfer"]),
        ("sync", blocked["sync"] | drained["sync"]),
        ("launch", launching),
    ):
        causes[cause], idle = idle & spans, idle - spans
    return causes | {"other": idle}


def _queued(idle: Intervals, starts: Floats, launched_at: Floats, launches: Events) -> Intervals:
    """The gaps before work whose launch call had already returned when the gap began."""
    calls = Intervals.of(launches)
    returned = launched_at.copy()
    inside = np.isfinite(launched_at) & calls.contains(launched_at)
    returned[inside] = calls.ends[np.searchsorted(calls.starts, launched_at[inside], "right") - 1]
    following = np.append(returned, np.nan)[np.searchsorted(starts, idle.ends)]
    is_queued = following <= idle.starts
    return Intervals(idle.starts[is_queued], idle.ends[is_queued])


def _drained(
    idle: Intervals, busy: Intervals, blocked: dict[str, Intervals], step: float
) -> dict[str, Intervals]:
    """The idle time that the host's waits caused by letting the GPU's queue run empty.

    Had the host not waited for a busy GPU, it would have been ahead by as long as it waited. So a
    wait answers for that much of the idle time that follows it within a step, and for no more.
    """
    waits = sorted(
        (end, lead, cause)
        for cause, spans in blocked.items()
        for end, lead in zip(spans.ends, busy.within(spans.starts, spans.ends), strict=True)
    )
    found: dict[str, list[tuple[float, float]]] = {cause: [] for cause in blocked}
    if len(idle) and waits:
        # Positions count idle seconds, so that a lead is used up only while the GPU idles.
        ends = np.array([end for end, _, _ in waits])
        reached = 0.0
        for (_, lead, cause), at, expires in zip(
            waits, idle.before(ends), idle.before(ends + step), strict=True
        ):
            begin = max(reached, at)
            if (end := min(begin + lead, expires)) > begin:
                found[cause].append((begin, end))
                reached = end
    return {
        cause: Intervals(*idle.after(np.array(spans).T)) if spans else Intervals()
        for cause, spans in found.items()
    }


def held_up(calls: Calls, busy: Intervals) -> float:
    """How long the host waited for a busy GPU: in a blocking call, or for room in its queue."""
    waiting = Intervals(calls.launches["start"] + _USUAL_LAUNCH, calls.launches["end"])
    for events in calls.waits.values():
        waiting |= Intervals.of(events)
    return (waiting & busy).seconds
