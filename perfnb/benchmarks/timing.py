"""Times the candidates of a case side by side, and records each round."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from perfnb.errors import PerfnbError
from perfnb.profiling.recorder import Recorder

_ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Candidate:
    name: str
    role: str
    """`baseline` (the fastest of them counts), `candidate`, or `copy` (the best bandwidth)."""
    nbytes: int
    """What one call cannot avoid reading and writing."""
    call: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    settling_calls: int = 1


def refuse_emulation() -> None:
    from numba import config

    for variable, what in (("ENABLE_CUDASIM", "the CUDA simulator"), ("DISABLE_JIT", "Python")):
        if getattr(config, variable):
            raise PerfnbError(
                f"NUMBA_{variable} is set, so this would time {what} and not the kernels; "
                "unset it and start a new process."
            )


def time_case(
    case: str,
    candidates: list[Candidate],
    repeats: int,
    device: torch.device,
    recorder: Recorder,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """Round 0 is each candidate's first call. In the others, all run once in a shuffled order."""

    def seconds_per_call(candidate: Candidate, calls: int) -> float:
        _wait(device)
        began = clock()
        for _ in range(calls):
            candidate.call()
        _wait(device)
        return (clock() - began) / calls

    def note(candidate: Candidate, turn: int, seconds: float) -> None:
        recorder.record.add_metric(f"{case} | {candidate.name}", seconds, turn, 1, False)

    recorder.timeline.switch("setup")
    recorder.announce(case)
    calls = {}
    for candidate in candidates:
        entry = {
            "case": case,
            "name": candidate.name,
            "role": candidate.role,
            "bytes": candidate.nbytes,
        }
        recorder.record.config["candidates"].append(entry)
        with candidate.context():
            note(candidate, 0, seconds_per_call(candidate, 1))
            calls[candidate] = math.ceil(_ROUND_SECONDS / max(1e-6, seconds_per_call(candidate, 1)))
    recorder.timeline.switch("other")
    shuffler = random.Random(case)
    for turn in range(1, repeats + 1):
        for candidate in shuffler.sample(candidates, len(candidates)):
            with candidate.context():
                # Untimed: it faults in what the context has just let go, and evens out the caches.
                seconds_per_call(candidate, candidate.settling_calls)
                note(candidate, turn, seconds_per_call(candidate, calls[candidate]))
        recorder.tick()


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
