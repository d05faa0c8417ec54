"""Restores the random streams and process-wide settings that a trial may have changed."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch.backends import cudnn, mkldnn

from perfnb.data.randomness import random_state, set_random_state
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.speedups.freeze_gc import anything_frozen
from perfnb.trials.random_streams import Access, attribute, private_streams


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch declines to say once it has been set for one back end alone
        return None


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # "cpu" would slow every op


_SETTINGS: tuple[Access, ...] = (
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, _set_default_device),
    (_matmul_precision, torch.set_float32_matmul_precision),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    attribute(mkldnn, "enabled"),
    attribute(cudnn, "enabled"),
    attribute(cudnn, "benchmark"),
    attribute(cudnn, "deterministic"),
    (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    (gc.get_threshold, lambda counts: gc.set_threshold(*counts)),
)


class State:
    """A snapshot of the global state, and of the private generators that `sources` hold."""

    def __init__(self, *sources: Any, mps: bool = False) -> None:
        streams: list[Access] = [(random_state, set_random_state), *private_streams(sources)]
        if torch.cuda.is_initialized():
            streams.append((torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
        if mps:
            streams.append((torch.mps.get_rng_state, torch.mps.set_rng_state))
        self._streams = [(put, get()) for get, put in streams]
        self._settings = [(get, put, now) for get, put in _SETTINGS if (now := get()) is not None]
        if not anything_frozen():  # thawing is all or nothing
            self._settings.append((anything_frozen, lambda _: gc.unfreeze(), False))

    def restore(self) -> None:
        with interrupts_deferred():
            for put, value in self._streams:
                put(value)
            for get, put, value in self._settings:
                if get() != value:  # setting some of them has a cost, or starts threads
                    put(value)
