"""Times the candidates of a case side by side, and records each round."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from perfnb.errors import PerfnbError
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.recording.recorder import Recorder
from perfnb.trials.interleaving import Report, Trials, describe
from perfnb.trials.state import State

_ROUND_SECONDS = 0.02
_TURN_SECONDS = 0.005
_CALLABLE_SECONDS = 0.06
"""What each round gives a callable, in turns."""
_SETTLING_SHARE = 5
_MAX_CALLS = 10**6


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
    turns: int = 1
    """In a round; the case takes its candidates' most."""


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
    """Round 0 is each candidate's first call. In the others, all run in a shuffled order."""
    timer = _Timer(case, candidates, _ROUND_SECONDS, device, recorder, clock)
    trials = Trials(timer.candidates, State())
    timer.warm_up(trials)
    for turn in range(1, repeats + 1):
        timer.note(turn, trials.round(timer.trial, max(c.turns for c in candidates)))
        recorder.tick()


def time_callables(
    callables: Mapping[str, Callable[[], Any]],
    repeats: int,
    device: torch.device,
    recorder: Recorder,
    report: Report,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """As `time_case`, in rounds of many short turns. All but the first callable may fail."""
    candidates = [
        Candidate(name, "candidate" if at else "baseline", 0, call, settling_calls=0)
        for at, (name, call) in enumerate(callables.items())
    ]
    timer = _Timer("call", candidates, _TURN_SECONDS, device, recorder, clock)
    trials = Trials(callables, State(*callables.values()), may_fail=list(callables)[1:])
    try:
        report(0, "warming up")
        timer.warm_up(trials)
        longest = max(timer.trial_seconds[name] for name in trials.running)
        passes = math.ceil(_CALLABLE_SECONDS / max(longest, _TURN_SECONDS))
        for turn in range(1, repeats + 1):
            report((turn - 1) / repeats, f"round {turn} of {repeats}")
            timer.note(turn, trials.round(timer.trial, passes))
            recorder.tick()
    finally:
        for name, error in trials.errors.items():
            timer.entries[name]["error"] = describe(error)


class _Timer:
    """Calls each candidate often enough for a trial to last `seconds`."""

    def __init__(
        self,
        case: str,
        candidates: list[Candidate],
        seconds: float,
        device: torch.device,
        recorder: Recorder,
        clock: Callable[[], float],
    ) -> None:
        self.candidates = {candidate.name: candidate for candidate in candidates}
        self.entries: dict[str, dict[str, Any]] = {
            c.name: {"case": case, "name": c.name, "role": c.role, "bytes": c.nbytes}
            for c in candidates
        }
        self.trial_seconds: dict[str, float] = {}
        self._case, self._seconds, self._device = case, seconds, device
        self._recorder, self._clock = recorder, clock
        self._calls: dict[str, int] = {}

    def warm_up(self, trials: Trials) -> None:
        self._recorder.timeline.switch("setup")
        self._recorder.announce(self._case)
        self._recorder.record.config["candidates"].extend(self.entries.values())
        first = trials.warm_up(self._calibrate)
        self.note(0, {name: first[name] for name in trials.running})
        self._recorder.timeline.switch("other")

    def note(self, turn: int, times: Mapping[str, float]) -> None:
        with interrupts_deferred():
            for name, seconds in times.items():
                self._recorder.record.add_metric(f"{self._case} | {name}", seconds, turn, 1, False)

    def trial(self, name: str) -> float:
        candidate, calls = self.candidates[name], self._calls[name]
        with candidate.context():
            # Untimed: it faults in what the context has just let go, and evens out the caches.
            if settling := max(candidate.settling_calls, calls // _SETTLING_SHARE):
                self._per_call(candidate, settling)
            return self._per_call(candidate, calls)

    def _calibrate(self, name: str) -> float:
        candidate, calls = self.candidates[name], 1
        with candidate.context():
            first = self._per_call(candidate, 1)
            # A single short call is mostly the clock's own time, and cold caches.
            while (each := self._per_call(candidate, calls)) * calls < self._seconds / 10:
                if calls >= _MAX_CALLS:
                    break
                calls *= 10
        self._calls[name] = min(_MAX_CALLS, math.ceil(self._seconds / max(1e-9, each)))
        self.trial_seconds[name] = self._calls[name] * each
        return first

    def _per_call(self, candidate: Candidate, calls: int) -> float:
        call = candidate.call
        _wait(self._device)
        began = self._clock()
        for _ in itertools.repeat(None, calls):
            call()
        _wait(self._device)
        return (self._clock() - began) / calls


def _wait(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
