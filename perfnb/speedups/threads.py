"""Set the number of threads that torch's CPU operators use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from perfnb.recording.cores import physical_cores
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.compile import is_compiled
from perfnb.speedups.target import Target

_SHORT_STEP = 0.005
"""A step of fewer seconds is mostly operators that are too small to share among threads."""


class Threads(Speedup):
    name = title = finding = "threads"
    effect = Effect.ROUNDING

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if target.device.type != "cpu" and profile.why_loading_is_fine():
            return "the work is on the GPU"
        if target.own_loop and any(map(is_compiled, target.models)):
            return "the model is compiled for this number of threads"
        cores, stock = physical_cores(), profile.own_threads
        current = profile.options.get("threads", stock)
        counts = [1] * (profile.step < _SHORT_STEP)
        counts += [min(cores, current // 2), min(cores, 2 * current)]
        untried = [count for count in dict.fromkeys(counts) if count not in (0, current, stock)]
        return untried or ("there is only one core" if cores == 1 else "no other count is left")

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        before = torch.get_num_threads()
        try:
            torch.set_num_threads(value)
            yield
        finally:
            torch.set_num_threads(before)

    def snippet(self, target: Target, value: Any) -> str:
        return f"torch.set_num_threads({value})"
