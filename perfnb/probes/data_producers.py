"""While training waits for data, finds what the prefetch thread or the workers are doing."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import psutil
from torch.utils.data import Subset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from perfnb.data.stage import Stage
from perfnb.probes.frames import Point, is_users, locals_of, points
from perfnb.probes.thread_frames import stack_of

_WAITS_FOR_THREAD = Stage._dequeue.__code__
_WAITS_FOR_WORKERS = _MultiProcessingDataLoaderIter._next_data.__code__


@dataclass
class Producer:
    points: list[Point] = field(default_factory=list)
    thread: int | None = None  # the native id, if the producer is a thread
    state: str | None = None
    """For workers: `idle` if they have made every batch that was asked for, `python` if one is
    computing, or else `blocked`."""
    workers: int = 0


def behind(stack: list[FrameType]) -> Producer | None:
    for outer in stack:
        if outer.f_code is _WAITS_FOR_WORKERS:
            has_batch = not any(frame.f_code.co_name == "poll" for frame in stack)
            return _workers(locals_of(outer)["self"], has_batch)
        if outer.f_code is _WAITS_FOR_THREAD:
            thread = locals_of(outer)["self"]._thread
            inner = stack_of(thread.ident)
            further = behind(inner) or Producer(thread=thread.native_id if inner else None)
            return replace(further, points=points(inner) + further.points)
    return None


def _all_ready(iterator: Any, has_batch: bool) -> bool:
    """Whether the queue holds every batch that was asked for, except one being handed over."""
    try:
        ready = iterator._worker_result_queue.qsize()
    except NotImplementedError:  # macOS
        return False
    return bool(ready >= max(1, iterator._tasks_outstanding - has_batch))


def _workers(iterator: Any, has_batch: bool) -> Producer:
    """We cannot read a worker's stack, so we report the dataset's method or `collate_fn`."""
    if _all_ready(iterator, has_batch):  # the dataset is not to blame for this wait
        return Producer(state="idle", workers=iterator._num_workers)
    dataset = iterator._dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    name = "__iter__" if iterator._dataset_kind else "__getitem__"
    functions = getattr(type(dataset), name, len), iterator._collate_fn
    codes = list(filter(None, (getattr(inspect.unwrap(f), "__code__", None) for f in functions)))
    code = next(filter(is_users, codes), codes[0] if codes else None)
    try:
        states = [psutil.Process(worker.pid).status() for worker in iterator._workers]
    except psutil.Error:  # a worker has just ended
        states = []
    state = "python" if psutil.STATUS_RUNNING in states else "blocked" if states else None
    found = [(code, code.co_firstlineno)] if code else []
    return Producer(found, state=state, workers=iterator._num_workers)
