"""Reduces a run of any length to the few kilobytes that a comparison needs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from perfnb.analysis.compare import bench_times, module_times
from perfnb.analysis.compare.curves import Curve, curves, interpolate
from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.rows import Floats

PERCENTS = np.concatenate([np.arange(100.0), [99.5, 99.9, 100]])
_LOSS = re.compile(r"train/loss(_\d+)?|val/loss")


class RunSummary:
    """A run's header. `summarize` adds what has to be read from its steps and metrics."""

    def __init__(self, record: Record) -> None:
        self.id, self.name, self.kind = record.id, record.name, record.kind
        self.status, self.error, self.started = record.status, record.error, record.started
        self.config, self.environment = record.config, record.environment
        self.steps, self.samples, self.bests = len(record.steps), record.samples, dict(record.bests)
        self.seconds = {"sample": math.nan, "step": math.nan, "run": record.wall or math.nan}
        """Per `sample` and per `step` after warm-up, and for the whole `run`; NaN if unknown."""
        self.phases = {"run": dict(record.seconds)}
        """Seconds by unit and phase. The unit `sample` has the same figures as `step`."""
        self.batch = math.nan
        """The samples in a typical step."""
        self.epoch_samples = math.nan
        """The samples in its first epoch, if that is known to be whole."""
        self.modules = module_times.read(record.modules)
        """The time in each module, in a typical step."""
        self.curves: dict[str, Curve] = {}
        """The series that have at least one finite value."""
        self.losses: dict[str, Curve] = {}
        """The training and validation losses, even if they are NaN throughout."""
        self.step_times: Floats | None = None
        """The step time after warm-up, at each percentile in PERCENTS."""
        self.cases = bench_times.read_cases(record) if bench_times.is_benchmark(record) else None

    @property
    def timed(self) -> list[bench_times.Timed]:
        """A benchmark's candidates in all its cases."""
        return [timed for members in (self.cases or {}).values() for timed in members]

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "crashed")

    @property
    def trial(self) -> tuple[str, int] | None:
        """The id of its sweep and its round, if it is a sweep's trial."""
        trial = self.config.get("trial")
        return (trial["group"], trial["round"]) if trial else None


Runs = Sequence[RunSummary]


def summarize(record: Record) -> RunSummary:
    found = RunSummary(record)
    if found.cases is not None:
        return found
    steps, totals, first_epoch = _read_steps(record)
    every = curves(record, steps)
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
        found.step_times = interpolate(steady, PERCENTS / 100 * (count - 1))
    return found


def _read_steps(record: Record) -> tuple[dict[str, Floats], dict[str, float], int]:
    """Return the `wall` and `samples` columns, each phase's sum, and the first epoch's steps.

    It reads in chunks, because copying every column of a million steps would dominate the time.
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
