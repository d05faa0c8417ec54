"""What every rule needs, and how a finding is put together."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from perfnb.analysis.blame import Sites, calls, seconds_in
from perfnb.analysis.findings import device_waits as waits
from perfnb.analysis.step_times import usual_step
from perfnb.records.diagnosis import Finding, Role, Stack
from perfnb.records.record import STEP_PHASES, Record

MIN_SECONDS, MIN_SAMPLED_SECONDS = 0.05, 0.02
_MIN_TRACED_STEPS = 3


class Evidence:
    """A record's training loop, without the first step, which starts workers and compiles.

    Thresholds are shares of `loop`, so that set-up hides nothing. Findings give shares of the run.
    """

    def __init__(self, record: Record) -> None:
        self.record, self.facts = record, record.facts
        self.has_steps = len(record.steps) > 0
        totals = record.steps.totals(start=1) if self.has_steps else record.seconds
        self.unit = "step" if self.has_steps else "batch"
        self.seconds = {phase: totals[phase] for phase in STEP_PHASES}
        self.loop = sum(self.seconds.values())
        # Waiting for rank 0 to send the epoch's order is not waiting for data.
        self.seconds["data"] = max(0.0, self.seconds["data"] - record.waits.get("data", 0.0))
        self.steps = max(1, (len(record.steps) or self.facts.get("beats", 0)) - 1)
        device = record.environment.get("device", "cpu")
        self.on_device = device != "cpu"
        self.on_cuda = not (device.isalpha() and device.islower())
        """A CUDA device is stored by product name. Only CUDA runs hold the device's own times."""
        # `train` on a cell or a script also profiles a loop of the user's.
        self.in_train = record.kind == "train" and not record.config.get("profile")
        # A profile with no steps timed ordinary code, but a `train` with none has failed.
        too_few = (0, 1) if self.in_train else (1,)
        self.is_enough = self.loop >= MIN_SECONDS and len(record.steps) not in too_few
        if record.kind == "trace":  # it was taken in mid-run, so its first step counts too
            self.is_enough = record.wall >= MIN_SECONDS or len(record.steps) >= _MIN_TRACED_STEPS

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.record.stacks)

    @cached_property
    def usual(self) -> dict[str, float]:
        return usual_step(self.record)

    def stacks(self, *phases: str) -> list[Stack]:
        """Return the stacks of these phases, except those sampled during garbage collection."""
        return [s for s in self.record.stacks if s.phase in phases and not s.collecting]

    def is_wait(self, stack: Stack) -> bool:
        """Whether the host may only have been waiting for a busy device, which costs nothing."""
        if calls(stack, "DataLoaderIter.__next__") or stack.has(Role.THREAD_WAIT):
            return False  # a dataset works on the host's own tensors
        if not self.on_device:
            return waits.only_reads_back(stack) and not waits.runs_python(stack)
        if waits.reads_back(stack) or waits.copies(stack):
            return True
        # Any call into torch can wait. Between steps on CUDA, `timed` corrects for that.
        known = ("data", "validation", "other") if self.on_cuda else ("data", "validation")
        return stack.phase not in known and not waits.runs_python(stack)

    def timed(self, stacks: Iterable[Stack]) -> float:
        """Return the stacks' seconds, scaled so that each phase's samples sum to its exact time."""
        if not self.on_cuda:
            return sum(stack.seconds * self._scales.get(stack.phase, 1) for stack in stacks)
        # Phases are the device's time, and samples the host's. Host code is charged only with the
        # device's time that nothing else in its phase can explain.
        stacks, total = list(stacks), 0.0
        for phase in {stack.phase for stack in stacks}:
            mine = seconds_in(s for s in stacks if s.phase == phase and not self.is_wait(s))
            others = self._working.get(phase, mine) - mine
            total += max(0.0, min(mine, self.seconds.get(phase, mine) - others))
        return total

    @cached_property
    def _working(self) -> dict[str, float]:
        return _by_phase([stack for stack in self.record.stacks if not self.is_wait(stack)])

    @cached_property
    def _scales(self) -> dict[str, float]:
        return {p: self.seconds[p] / s for p, s in _by_phase(self.record.stacks).items() if s}

    def per_step(self, seconds: float) -> str:
        return duration(seconds / self.steps)

    def finding(
        self, kind: str, where: str, seconds: float, what: str, fix: str = "", **speedups: Any
    ) -> Finding:
        """Return a finding that costs `seconds`. `speedups` are the keywords that would fix it."""
        share = min(1.0, seconds / self.record.wall)
        message, gain = f"{what}: {share:.0%} of the run.", self.gain(seconds)
        return Finding(
            kind, where.replace("`", ""), share, message, fix.strip(), "", gain, speedups
        )

    def gain(self, saved_seconds: float) -> float:
        """Return how many times as fast the run would be without these seconds."""
        return 1 / (1 - min(0.99, saved_seconds / self.record.wall))


def _by_phase(stacks: list[Stack]) -> dict[str, float]:
    return {p: seconds_in(s for s in stacks if s.phase == p) for p in STEP_PHASES}


def duration(seconds: float) -> str:
    """Format seconds to two figures, which is as precise as sampling is."""
    value, unit = (seconds, "s") if seconds >= 0.995 else (seconds * 1e3, "ms")
    return f"{float(f'{value:.2g}'):g} {unit}"
