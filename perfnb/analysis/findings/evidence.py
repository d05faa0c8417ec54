"""What every rule needs, and how a finding is put together."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from perfnb.analysis.blame import Sites, calls, seconds_in
from perfnb.analysis.findings import waits
from perfnb.analysis.step_times import usual_step
from perfnb.records.diagnosis import Finding, Stack
from perfnb.records.record import STEP_PHASES, Record

MIN_SECONDS = 0.05


class Evidence:
    """The first step, which starts workers and compiles, and all after the last are left out.

    A rule's thresholds are shares of `loop`, so that a long set-up hides nothing. What it reports
    is a share of the whole run.
    """

    def __init__(self, record: Record) -> None:
        self.record, self.facts = record, record.facts
        self.has_steps = len(record.steps) > 0
        self.seconds = {p: 0.0 if self.has_steps else record.seconds[p] for p in STEP_PHASES}
        for start, rows in record.steps.chunks():
            for phase in STEP_PHASES:
                self.seconds[phase] += float(rows[phase][start == 0 :].sum())
        self.loop = sum(self.seconds.values())
        # An epoch's order comes from rank 0, and a wait for that is none for data.
        self.seconds["data"] = max(0.0, self.seconds["data"] - record.waits.get("data", 0.0))
        self.steps = max(1, (len(record.steps) or self.facts.get("beats", 0)) - 1)
        device = record.environment.get("device", "cpu")
        self.on_device = device != "cpu"
        self.on_cuda = not (device.isalpha() and device.islower())
        """CUDA devices have product names. Only their runs hold the device's own timeline."""
        self.in_train = record.kind != "profile"
        # A profile with no step is one of plain code; a `train` with none has failed.
        too_few = (0, 1) if self.in_train else (1,)
        self.is_enough = self.loop >= MIN_SECONDS and len(record.steps) not in too_few

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.record.stacks)

    @cached_property
    def usual(self) -> dict[str, float]:
        return usual_step(self.record)

    def stacks(self, *phases: str) -> list[Stack]:
        """Those of these phases, less the collector's."""
        return [s for s in self.record.stacks if s.phase in phases and not s.collecting]

    def is_wait(self, stack: Stack) -> bool:
        """Whether the host may only have been waiting for a busy device, which costs nothing."""
        if calls(stack, "DataLoaderIter.__next__", "Stage._dequeue"):
            return False  # a dataset works on the host's own tensors
        if not self.on_device:
            return waits.only_reads_back(stack) and not waits.runs_python([stack])
        if waits.reads_back(stack) or waits.copies(stack):
            return True
        # Any call into torch can wait. Between steps, CUDA's timeline tells; see `timed`.
        is_known = stack.phase in ("data", "validation") or (
            self.on_cuda and stack.phase == "other"
        )
        return not (is_known or waits.runs_python([stack]))

    def timed(self, stacks: Iterable[Stack]) -> float:
        """Their seconds. A phase's time is known exactly, so samples only have to share it out."""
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
        working = [stack for stack in self.record.stacks if not self.is_wait(stack)]
        return {p: seconds_in(s for s in working if s.phase == p) for p in STEP_PHASES}

    @cached_property
    def _scales(self) -> dict[str, float]:
        sampled = {
            p: seconds_in(s for s in self.record.stacks if s.phase == p) for p in STEP_PHASES
        }
        return {p: self.seconds[p] / seconds for p, seconds in sampled.items() if seconds}

    def finding(
        self,
        kind: str,
        where: str,
        seconds: float,
        what: str,
        fix: str,
        saves: float | None = None,
    ) -> Finding:
        """`saves` is the most that the fix could take off, if that is not all of `seconds`."""
        wall = self.record.wall
        share = min(1.0, seconds / wall)
        gain = 1 / (1 - min(0.99, share if saves is None else saves / wall))
        message = f"{what}: {share:.0%} of the run."
        return Finding(kind, where.replace("`", ""), share, message, fix.strip(), gain=gain)


def duration(seconds: float) -> str:
    """To two figures, which is as much as sampling can tell."""
    value, unit = (seconds, "s") if seconds >= 0.995 else (seconds * 1e3, "ms")
    return f"{float(f'{value:.2g}'):g} {unit}"
