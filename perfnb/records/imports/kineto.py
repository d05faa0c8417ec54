"""Reads a torch.profiler trace, in Kineto's Chrome format, into columns of host and GPU events."""

from __future__ import annotations

import math
import re
from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from perfnb.errors import PerfnbError
from perfnb.records.imports import trace_file


class Kind(IntEnum):
    OPERATOR = 0
    """In old traces, annotations are operators too."""
    ANNOTATION = 1
    PYTHON = 2
    RUNTIME = 3
    """A call into CUDA, HIP or the like."""
    KERNEL = 4
    COPY = 5
    MEMSET = 6


_KINDS = {
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver"), Kind.RUNTIME),
    **dict.fromkeys(("xpu_runtime", "xpu_driver"), Kind.RUNTIME),
    **dict.fromkeys(("privateuse1_runtime", "privateuse1_driver"), Kind.RUNTIME),
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "memcpy"), Kind.COPY),
    **dict.fromkeys(("gpu_memset", "memset"), Kind.MEMSET),
}
"""`gpu_user_annotation` and `cuda_sync` are on the GPU's tracks too, but they are not work."""
_MIN_PYTHON_MICROSECONDS = 200
"""Python calls only serve to name long waits, and `with_stack` records millions of short ones."""

_CODES = ("kind", "name", "track", "correlation", "size")
EVENT = np.dtype([("start", "f8"), ("end", "f8"), *((column, "i8") for column in _CODES)])
"""Times are seconds from the first event. `name` is a position in `Trace.names`. `track` numbers a
host thread or a GPU. `correlation` links GPU work to the call that launched it, or is -1. `size` is
a kernel's thread blocks or a copy's bytes, or 0 if unknown."""
Events = npt.NDArray[Any]


@dataclass
class Trace:
    host: Events
    device: Events
    """Both are sorted by start, with an enclosing event before those inside it."""
    names: list[str]
    processes: list[Any]
    """The process id of each host thread."""
    properties: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Kineto's `deviceProperties`, by GPU."""
    distributed: dict[str, Any] = field(default_factory=dict)
    peak_memory: dict[int, float] = field(default_factory=dict)
    """Allocated bytes by GPU, if the trace was made with `profile_memory`."""
    unreadable: int = 0
    """How many events were left out because they make no sense."""

    def named(self, events: Events, pattern: str) -> npt.NDArray[np.bool_]:
        """Which of the events have a name in which the regular expression is found."""
        search, used = re.compile(pattern).search, np.zeros(len(self.names), bool)
        used[events["name"]] = True
        for code in np.flatnonzero(used).tolist():
            used[code] = search(self.names[code]) is not None
        return used[events["name"]]


class _Arguments(msgspec.Struct, gc=False):
    correlation: Any = None
    device: Any = None
    grid: Any = None
    bytes: Any = None
    memory_device: Any = msgspec.field(default=None, name="Device Id")
    allocated: Any = msgspec.field(default=None, name="Total Allocated")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = math.nan
    dur: float = math.nan
    args: _Arguments | None = None


_NO_ARGUMENTS, _WIDTH = _Arguments(), 2 + len(_CODES)


def read(path: Path) -> Trace:
    content = trace_file.load(path)
    if isinstance(content.other_data, dict) and content.other_data.get("generator") == "perfnb":
        raise PerfnbError(f"{path} was exported by perfnb; open its run with `perfnb show`.")
    decode = msgspec.json.Decoder(_Event, strict=False).decode
    names: dict[str, int] = {}
    threads: dict[tuple[Any, str], int] = {}
    peaks: dict[int, float] = {}
    values, unreadable = array("d"), 0
    for raw in content.trace_events:
        try:
            event = _decoded(decode, raw)
        except (msgspec.DecodeError, RecursionError):
            unreadable += 1
            continue
        args = event.args or _NO_ARGUMENTS
        if args.allocated is not None and (gpu := _whole(args.memory_device, -1)) >= 0:
            peaks[gpu] = max(peaks.get(gpu, 0), _whole(args.allocated, 0))
        kind = _KINDS.get(event.cat.lower()) if event.ph == "X" else None
        if kind is None or (kind is Kind.PYTHON and event.dur < _MIN_PYTHON_MICROSECONDS):
            continue
        if not (0 <= event.ts < 1e18 and 0 <= event.dur < 1e12):
            unreadable += 1
            continue
        if kind < Kind.KERNEL:
            track, size = threads.setdefault((event.pid, str(event.tid)), len(threads)), 0
        else:
            track, size = _whole(args.device, _whole(event.pid, 0)), _size(args)
        name = names.setdefault(event.name, len(names))
        values.extend((event.ts, event.dur, kind, name, track, _whole(args.correlation, -1), size))
    if not values:
        raise trace_file.not_a_trace(path, "it holds no operators, CUDA calls or kernels")
    events = _as_events(np.frombuffer(values).reshape(-1, _WIDTH))
    if not (events["end"] > events["start"]).any():
        raise trace_file.not_a_trace(path, "no time passes in it")
    unreadable += len(values) // _WIDTH - len(events)
    on_host = events["kind"] < Kind.KERNEL
    listed = content.device_properties if isinstance(content.device_properties, list) else []
    return Trace(
        events[on_host],
        events[~on_host],
        list(names),
        [process for process, _ in threads],
        {_whole(p.get("id"), at): p for at, p in enumerate(listed) if isinstance(p, dict)},
        content.distributed_info if isinstance(content.distributed_info, dict) else {},
        peaks,
        unreadable,
    )


def _decoded(decode: Any, raw: msgspec.Raw) -> _Event:
    try:
        return decode(raw)
    except (UnicodeDecodeError, msgspec.DecodeError):  # Kineto may write invalid UTF-8
        return decode(bytes(raw).decode(errors="replace"))


def _whole(value: Any, otherwise: int) -> int:
    return value if type(value) is int and abs(value) < 2**53 else otherwise


def _size(args: _Arguments) -> int:
    if isinstance(args.grid, list):
        return _whole(math.prod(_whole(side, 0) for side in args.grid[:3]), 0)
    return _whole(args.bytes, 0)


def _as_events(table: npt.NDArray[np.float64]) -> Events:
    # Kineto writes a time of 0 for an event whose start it missed. Its clock starts much earlier.
    timed = table[:, 0] > 0
    if timed.any() and not timed.all() and table[timed, 0].min() > 1e6:
        table = table[timed]
    events = np.empty(len(table), EVENT)
    start = table[:, 0] - table[:, 0].min()
    events["start"], events["end"] = start / 1e6, (start + table[:, 1]) / 1e6
    for at, column in enumerate(_CODES, 2):
        events[column] = table[:, at]
    return events[np.lexsort((-events["end"], events["start"]))]
