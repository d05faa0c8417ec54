"""What a comparison keeps of a run: a few kilobytes, however long the run was."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from perfnb.analysis.compare import module_times, rounds
from perfnb.analysis.compare.curves import Curve, curves
from perfnb.analysis.compare.module_times import ModuleTimes
from perfnb.records.best import Best
from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.rows import Floats

PERCENTS = np.concatenate([np.arange(100.0), [99.5, 99.9, 100]])
_LOSS = re.compile(r"train/loss(_\d+)?|val/loss")


@dataclass(eq=False)
class Digest:
    id: str
    name: str
    kind: str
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
    samples: int
    batch: float = math.nan
    """The samples in a typical step."""
    epoch_samples: float = math.nan
    """The samples in its first epoch, if that is known to be whole."""
    modules: ModuleTimes = field(default_factory=ModuleTimes)
    """In a typical step."""
    curves: dict[str, Curve] = field(default_factory=dict)
    """Those that have something to draw."""
    losses: dict[str, Curve] = field(default_factory=dict)
    """The training and validation losses, even if they are NaN throughout."""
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
        record.kind,
        record.status,
        record.error,
        record.started,
        record.config,
        record.environment,
        len(record.steps),
        {"sample": math.nan, "step": math.nan, "run": record.wall or math.nan},
        {"run": dict(record.seconds)},
        dict(record.bests),
        record.samples,
    )
    if rounds.is_benchmark(record):
        found.cases = rounds.read_cases(record)
        return found
    steps, totals, first_epoch = _read_steps(record)
    every, found.modules = curves(record, steps), module_times.read(record.modules)
    found.curves = {name: curve for name, curve in every.items() if not np.isnan(curve.value).all()}
    found.losses = {name: curve for name, curve in every.items() if _LOSS.fullmatch(name)}
    to_the_end = record.config.get("epochs") and not record.config.get("steps")
    if first_epoch < found.steps or (to_the_end and record.status == "finished"):
        found.epoch_samples = float(steps["samples"][:first_epoch].sum())
    unsteady = record.unsteady_steps()
    if count := found.steps - len(unsteady):
        left_out = record.steps.pick(unsteady)
        # Rounding must not take a phase that ran only in the warm-up below zero.
        phases = {p: max(0.0, totals[p] - float(left_out[p].sum())) / count for p in STEP_PHASES}
        found.phases |= {"sample": phases, "step": phases}
        steady = np.delete(steps["wall"], unsteady)
        found.seconds["step"] = float(steady.mean())
        if (speed := record.throughput) > 0:
            found.seconds["sample"] = 1 / speed
        found.batch = float(np.median(steps["samples"][:1000]))
        steady.sort()
        at = PERCENTS / 100 * (count - 1)
        below, above = steady[np.floor(at).astype(np.intp)], steady[np.ceil(at).astype(np.intp)]
        found.step_times = below + (above - below) * (at % 1)
    return found


def _read_steps(record: Record) -> tuple[dict[str, Floats], dict[str, float], int]:
    """`wall` and `samples`, each phase's sum, and the number of steps in the first epoch.

    By chunks: with a million steps, fresh memory for a copy of every column is most of the cost.
    """
    steps = {name: np.empty(len(record.steps)) for name in ("wall", "samples")}
    totals, first_epoch = dict.fromkeys(STEP_PHASES, 0.0), 0
    epoch = record.steps.read(0, 1)["epoch"]
    for start, rows in record.steps.chunks(2**13):
        for name, column in steps.items():
            column[start : start + len(rows[name])] = rows[name]
        for phase in STEP_PHASES:
            totals[phase] += float(rows[phase].sum())
        first_epoch += int(np.count_nonzero(rows["epoch"] == epoch))
    return steps, totals, first_epoch
