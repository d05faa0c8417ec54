"""What a trial could leave behind for the next: random streams and process-wide settings."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.backends import cudnn, mkldnn

from perfnb.profiling.interrupts import interrupts_deferred

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]
_SEARCH_DEPTH = 4
_SHORT = 32
"""A longer list holds samples, and not datasets or transforms."""


def _attribute(owner: Any, name: str) -> _Access:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch declines to say once it has been set for one back end alone
        return None


_SETTINGS: tuple[_Access, ...] = (
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (_matmul_precision, lambda level: level and torch.set_float32_matmul_precision(level)),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    _attribute(mkldnn, "enabled"),
    _attribute(cudnn, "enabled"),
    _attribute(cudnn, "benchmark"),
    _attribute(cudnn, "deterministic"),
    (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    (gc.get_threshold, lambda counts: gc.set_threshold(*counts)),
)


def _generators_in(value: Any, depth: int, seen: set[int]) -> Iterator[_Access]:
    """Those that a loader holds, or its sampler, its dataset or their transforms."""
    if id(value) in seen:
        return
    if isinstance(value, torch.Generator | np.random.RandomState):
        yield value.get_state, value.set_state
    elif isinstance(value, np.random.Generator):
        yield _attribute(value.bit_generator, "state")
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield value.getstate, value.setstate
    elif depth:
        is_list = isinstance(value, list | tuple)
        for child in value[:_SHORT] if is_list else getattr(value, "__dict__", {}).values():
            yield from _generators_in(child, depth - 1, seen)
        return
    else:
        return
    seen.add(id(value))


class State:
    """As it is when this is made, with the private generators of `sources`."""

    def __init__(self, *sources: Any) -> None:
        seen: set[int] = set()
        streams: list[_Access] = [
            (random.getstate, random.setstate),
            (partial(np.random.get_state, legacy=False), np.random.set_state),
            (torch.get_rng_state, torch.set_rng_state),
            *(found for s in sources for found in _generators_in(s, _SEARCH_DEPTH, seen)),
        ]
        if torch.cuda.is_initialized():
            streams.append((torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
        self._streams = [(put, get()) for get, put in streams]
        self._settings = [(get, put, get()) for get, put in _SETTINGS]

    def restore(self) -> None:
        with interrupts_deferred():
            for put, value in self._streams:
                put(value)
            for get, put, value in self._settings:
                if get() != value:  # setting some of them has a cost, or starts threads
                    put(value)
