"""Times the candidates of a case side by side, and records each round."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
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
"""The time that a callable gets in each round, split into short turns."""
_SETTLING_SHARE = 5
_MAX_CALLS = 10**6


@dataclass(frozen=True)
class Candidate:
    name: str
    role: str
    """`baseline` (the fastest of them counts), `candidate`, or `copy` (the best bandwidth)."""
    nbytes: int
    """The least that one call must read and write."""
    call: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    settling_calls: int = 1
    turns: int = 1
    """Trials per round. A case uses the largest number among its candidates."""


def refuse_emulation() -> None:
    from numba import config

    for variable, what in (("ENABLE_CUDASIM", "the CUDA simulator"), ("DISABLE_JIT", "Python")):
        if getattr(config, variable):
            raise PerfnbError(
                f"NUMBA_{variable} is set, so this would time {what} and not the kernels; "
                "unset it and start a new process."
            )


def begin_case(recorder: Recorder, case: str) -> None:
    recorder.timeline.switch("setup")
    recorder.announce(case)


def add_candidates(recorder: Recorder, entries: Iterable[dict[str, Any]]) -> None:
    recorder.describe(config={"candidates": [*recorder.record.config["candidates"], *entries]})


def add_round(recorder: Recorder, case: str, turn: int, times: Mapping[str, float]) -> None:
    with interrupts_deferred():  # a round is stored whole or not at all
        for name, seconds in times.items():
            recorder.add_metric(f"{case} | {name}", seconds, turn, 1, False)


def time_case(
    case: str,
    candidates: list[Candidate],
    repeats: int,
    device: torch.device,
    recorder: Recorder,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """Record each candidate's first call as round 0, and then time rounds in shuffled order."""
    timer = _Timer(case, {c.name: c for c in candidates}, _ROUND_SECONDS, device, recorder, clock)
    trials = Trials(timer.candidates, State())
    timer.warm_up(trials)
    for turn in range(1, repeats + 1):
        timer.round(trials, turn, max(c.turns for c in candidates))


def time_callables(
    callables: Mapping[str, Callable[[], Any]],
    repeats: int,
    device: torch.device,
    recorder: Recorder,
    report: Report,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """Like `time_case`, in rounds of many short turns. All but the first callable may fail."""
    candidates = {
        name: Candidate(name, "candidate" if at else "baseline", 0, call, settling_calls=0)
        for at, (name, call) in enumerate(callables.items())
    }
    timer = _Timer("call", candidates, _TURN_SECONDS, device, recorder, clock)
    trials = Trials(callables, State(*callables.values()), may_fail=list(callables)[1:])
    try:
        report(0, "warming up")
        timer.warm_up(trials)
        longest = max(timer.trial_seconds[name] for name in trials.running)
        passes = math.ceil(_CALLABLE_SECONDS / max(longest, _TURN_SECONDS))
        for turn in range(1, repeats + 1):
            report((turn - 1) / repeats, f"round {turn} of {repeats}")
            timer.round(trials, turn, passes)
    finally:
        for name, error in trials.errors.items():
            timer.entries[name]["error"] = describe(error)


@dataclass
class _Timer:
    """Calls each candidate often enough for a trial to last `seconds`."""

    case: str
    candidates: dict[str, Candidate]
    seconds: float
    device: torch.device
    recorder: Recorder
    clock: Callable[[], float]
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    trial_seconds: dict[str, float] = field(default_factory=dict)
    _calls: dict[str, int] = field(default_factory=dict)

    def warm_up(self, trials: Trials) -> None:
        begin_case(self.recorder, self.case)
        self.entries = {
            name: {"case": self.case, "name": name, "role": c.role, "bytes": c.nbytes}
            for name, c in self.candidates.items()
        }
        add_candidates(self.recorder, self.entries.values())
        first = trials.warm_up(self._calibrate)
        add_round(self.recorder, self.case, 0, {name: first[name] for name in trials.running})
        self.recorder.timeline.switch("other")

    def round(self, trials: Trials, turn: int, passes: int) -> None:
        add_round(self.recorder, self.case, turn, trials.round(self.trial, passes))
        self.recorder.tick()

    def trial(self, name: str) -> float:
        candidate, calls = self.candidates[name], self._calls[name]
        with candidate.context():
            # Untimed calls fault in the memory that the context released, and warm the caches.
            if settling := max(candidate.settling_calls, calls // _SETTLING_SHARE):
                self._per_call(candidate, settling)
            return self._per_call(candidate, calls)

    def _calibrate(self, name: str) -> float:
        candidate, calls = self.candidates[name], 1
        with candidate.context():
            first = self._per_call(candidate, 1)
            # A single short call is mostly the clock's own time, and cold caches.
            while (each := self._per_call(candidate, calls)) * calls < self.seconds / 10:
                if calls >= _MAX_CALLS:
                    break
                calls *= 10
        self._calls[name] = min(_MAX_CALLS, math.ceil(self.seconds / max(1e-9, each)))
        self.trial_seconds[name] = self._calls[name] * each
        return first

    def _per_call(self, candidate: Candidate, calls: int) -> float:
        call = candidate.call
        wait_for(self.device)
        began = self.clock()
        for _ in itertools.repeat(None, calls):
            call()
        wait_for(self.device)
        return (self.clock() - began) / calls


def wait_for(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
