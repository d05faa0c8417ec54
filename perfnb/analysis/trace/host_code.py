"""Names the host code behind a stretch of time, and totals a CPU trace's operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from perfnb.analysis.trace.intervals import Intervals
from perfnb.analysis.trace.kernels import shown
from perfnb.analysis.trace.steps import STEP_MARK
from perfnb.records.imports.kineto import Events, Kind, Trace
from perfnb.records.masking.source import mask_text

MAX_OPERATORS = 300
_LIBRARY = (
    r"^<built-in|^nn\.Module|^<frozen|-packages/|/lib/python|^(torch\w*|threading|queue|contextlib"
    r"|multiprocessing|runpy|selectors|IPython|ipykernel|perfnb)\b"
)
_INTERNAL = r"^aten::(_local_scalar_dense|_to_copy|copy_)$"


def place(trace: Trace, host: Events, spans: Intervals) -> str:
    """The innermost operator, and the user's function or annotation, that hold most of `spans`."""
    host = host[~trace.named(host, STEP_MARK)]
    is_python = host["kind"] == Kind.PYTHON
    is_operator = (host["kind"] == Kind.OPERATOR) & ~trace.named(host, _INTERNAL)
    is_users = (is_python & ~trace.named(host, _LIBRARY)) | (host["kind"] == Kind.ANNOTATION)
    inner = _innermost(trace, host[is_operator], spans)
    inner = inner or _innermost(trace, host[host["kind"] < Kind.KERNEL], spans, Kind.RUNTIME)
    names = filter(None, (inner, _innermost(trace, host[is_users], spans)))
    return " in ".join(f"`{name}`" for name in names)


def _innermost(trace: Trace, events: Events, spans: Intervals, kind: Kind | None = None) -> str:
    """Of the names that cover more than half of `spans`, the one with the least time in all."""
    events = events if kind is None else events[events["kind"] == kind]
    if not len(events) or not spans.seconds:
        return ""
    covered = np.bincount(events["name"], spans.within(events["start"], events["end"]))
    totals = np.bincount(events["name"], events["end"] - events["start"])
    totals[covered <= spans.seconds / 2] = np.inf
    if np.isinf(totals.min()):
        return ""
    return shown(mask_text(trace.names[totals.argmin()][:2000]), 100).replace("`", "'")


def operators(trace: Trace, host: Events, window: Intervals) -> list[dict[str, Any]]:
    """Rows of OP_COLUMNS, largest total first. Own time leaves out the operators inside."""
    events = host[(host["kind"] == Kind.OPERATOR) & window.contains(host["start"])]
    events = events[~trace.named(events, rf"^autograd::engine|#|{STEP_MARK}")]
    whole = events["end"] - events["start"]
    own = whole.tolist()
    open_by_thread: dict[int, list[tuple[float, int]]] = {}
    columns = (events[column].tolist() for column in ("track", "start", "end"))
    for at, (thread, start, end) in enumerate(zip(*columns, strict=True)):
        enclosing = open_by_thread.setdefault(thread, [])
        while enclosing and enclosing[-1][0] <= start:
            enclosing.pop()
        if enclosing:
            own[enclosing[-1][1]] -= end - start
        enclosing.append((end, at))
    totals, owns = np.bincount(events["name"], whole), np.bincount(events["name"], own)
    rows = []
    for code in np.argsort(-totals, kind="stable")[:MAX_OPERATORS]:
        if totals[code] > 0:
            times = whole[events["name"] == code]
            name = shown(mask_text(trace.names[code][:2000]))
            row = {"name": name, "shapes": "", "count": len(times)}
            figures = {"total": totals[code], "own": max(0, owns[code]), "mean": times.mean()}
            figures |= {"spread": times.std(), "min": times.min(), "max": times.max()}
            rows.append(row | {key: float(value) for key, value in figures.items()})
    return rows
