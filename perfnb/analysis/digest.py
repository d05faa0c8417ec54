"""What a comparison keeps of a run: a few kilobytes, however long the run was."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from perfnb.analysis import module_times, rounds
from perfnb.analysis.curves import Curve, curves
from perfnb.analysis.module_times import ModuleTimes
from perfnb.records.best import Best
from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.rows import Floats

PERCENTS = np.concatenate([np.arange(100.0), [99.5, 99.9, 100]])


@dataclass(eq=False)
class Digest:
    id: str
    name: str
    status: str
    error: str | None
    started: datetime
    config: dict[str, Any]
    environment: dict[str, Any]
    steps: int
    seconds: dict[str, float]
    """Per `sample` and per `step` after warm-up, and for the whole `run`; NaN where unknown."""
    phases: dict[str, dict[str, float]]
    """By that unit and then by phase, seconds that are in proportion to the unit's."""
    bests: dict[str, Best]
    batch: float = math.nan
    """The samples in a typical step."""
    epoch_samples: float = math.nan
    """The samples in its first epoch, if that is known to be whole."""
    modules: ModuleTimes = field(default_factory=ModuleTimes)
    """In a typical step."""
    curves: dict[str, Curve] = field(default_factory=dict)
    step_times: Floats | None = None
    """After warm-up, at each of PERCENTS."""
    cases: rounds.Cases | None = None
    """None unless it is a benchmark."""

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "crashed")

    @property
    def trial(self) -> tuple[str, int] | None:
        """Its sweep, and its round in that."""
        trial = self.config.get("trial")
        return (trial["group"], trial["round"]) if trial else None


def digest(record: Record) -> Digest:
    found = Digest(
        record.id,
        record.name,
        record.status,
        record.error,
        record.started,
        record.config,
        record.environment,
        len(record.steps),
        {"sample": math.nan, "step": math.nan, "run": record.wall or math.nan},
        {"run": dict(record.seconds)},
        dict(record.bests),
    )
    if rounds.is_benchmark(record):
        found.cases = rounds.read_cases(record)
        return found
    steps = record.steps.read()
    found.curves, found.epoch_samples = curves(record, steps), _epoch_samples(record, steps)
    found.modules = module_times.read(record.modules)
    steady = record.steady_steps()
    if len(steady["wall"]):
        phases = {phase: float(steady[phase].mean()) for phase in STEP_PHASES}
        found.phases |= {"sample": phases, "step": phases}
        found.seconds["step"] = float(steady["wall"].mean())
        if (speed := record.throughput) > 0:
            found.seconds["sample"] = 1 / speed
        found.batch = float(np.median(steady["samples"][:1000]))
        found.step_times = np.percentile(np.sort(steady["wall"]), PERCENTS)
    return found


def _epoch_samples(record: Record, steps: dict[str, Floats]) -> float:
    first = steps["epoch"] == steps["epoch"][:1]
    to_the_end = record.config.get("epochs") and not record.config.get("steps")
    whole = not first.all() or (to_the_end and record.status == "finished")
    return (whole and float(steps["samples"][first].sum())) or math.nan
