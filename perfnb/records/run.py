"""The public face of a record."""

from __future__ import annotations

import copy
from dataclasses import astuple
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from perfnb.records.diagnosis import (
    FUNCTION_COLUMNS,
    MODULE_COLUMNS,
    OP_COLUMNS,
    Finding,
    functions,
)
from perfnb.records.ranks import RANK_COLUMNS, own_seconds
from perfnb.records.record import KERNEL_COLUMNS, STAGE_COLUMNS, Kind, Record


class Run:
    """One training run. Times are in seconds; steps count from 0 and epochs from 1.

    Every table is a fresh copy, so changing one changes nothing else.
    """

    def __init__(self, record: Record, model: Any = None) -> None:
        self._record = record
        self._model = model

    def __repr__(self) -> str:
        steps = len(self._record.steps)
        return f"<Run {self.id} {self.name!r}: {self.status}, {steps:,} steps in {self.wall:.1f} s>"

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def kind(self) -> Kind:
        """The function that made the run: `train`, `profile`, `bench` or `tune`."""
        return self._record.kind

    @property
    def started(self) -> datetime:
        return self._record.started

    @property
    def status(self) -> str:
        """`running`, `finished`, `interrupted`, `failed` or `crashed`."""
        return self._record.status

    @property
    def error(self) -> str | None:
        """The exception that ended a failed run."""
        return self._record.error

    @property
    def config(self) -> dict[str, Any]:
        return copy.deepcopy(self._record.config)

    @property
    def environment(self) -> dict[str, Any]:
        return copy.deepcopy(self._record.environment)

    @property
    def notes(self) -> dict[str, str]:
        """What perfnb chose and why, by topic, such as `prefetch` and `kernels`."""
        return dict(self._record.notes)

    @property
    def model(self) -> Any:
        """The trained module, on the run that `train` returned. Weights are not stored."""
        return self._model

    @property
    def wall(self) -> float:
        return self._record.wall

    @property
    def throughput(self) -> float:
        """Training samples a second after warm-up; NaN for a run of fewer than two steps."""
        return self._record.throughput

    @property
    def breakdown(self) -> pd.Series:
        """Where the time went. It sums to `wall`."""
        return pd.Series(self._record.seconds, name="seconds")

    @property
    def steps(self) -> pd.DataFrame:
        """A row per optimizer step; its phases sum to its `wall`."""
        frame = pd.DataFrame(self._record.steps.read())
        return frame.astype({"epoch": "int64", "samples": "int64"}).rename_axis("step")

    @property
    def metrics(self) -> pd.DataFrame:
        """`name step value`. Training values are means since the point before."""
        rows = self._record.metrics.read()
        windowed = np.unique(rows["name"][rows["whole_phase"] == 0])
        keep = (rows["whole_phase"] == 0) | ~np.isin(rows["name"], windowed)
        names = pd.Index(self._record.metric_names, dtype=str)
        return pd.DataFrame(
            {
                "name": names.take(rows["name"][keep].astype(np.intp)),
                "step": rows["step"][keep].astype(np.int64),
                "value": rows["value"][keep],
            }
        )

    @property
    def epochs(self) -> pd.DataFrame:
        """A row per epoch and a column per meter: its mean over the epoch, weighted by samples."""
        columns: dict[str, dict[int, float]] = {}
        for name, value, _, epoch in self._record.phase_means():
            columns.setdefault(name, {})[epoch] = value
        return pd.DataFrame(columns).sort_index().rename_axis("epoch")

    @property
    def best(self) -> pd.DataFrame:
        """By metric name, its best value in `epochs`, for metrics whose direction is known."""
        bests = self._record.bests
        return pd.DataFrame(
            [astuple(best) for best in bests.values()],
            index=pd.Index(list(bests), name="name"),
            columns=["value", "step", "epoch", "direction"],
        )

    @property
    def findings(self) -> list[Finding]:
        """What is worth fixing, largest first. Empty for a healthy run, and until a run ends."""
        return list(self._record.findings)

    @property
    def modules(self) -> pd.DataFrame:
        """Seconds a step by module. `forward` and `backward` include children; `own_` do not."""
        return pd.DataFrame(self._record.modules, columns=MODULE_COLUMNS)

    @property
    def ops(self) -> pd.DataFrame:
        """A row per operator and input shapes, over the steps that `ops=True` sampled."""
        return pd.DataFrame(self._record.ops, columns=OP_COLUMNS)

    @property
    def functions(self) -> pd.DataFrame:
        """`function where source phase seconds share`: sampled time by line of the user's code."""
        return pd.DataFrame(functions(self._record.stacks, self.wall), columns=FUNCTION_COLUMNS)

    @property
    def sections(self) -> pd.DataFrame:
        """`seconds` and `calls` by the name given to `perfnb.section`."""
        sections = self._record.sections.copy()
        names = pd.Index(list(sections), name="name")
        return pd.DataFrame(list(sections.values()), names, ["seconds", "calls"])

    @property
    def ranks(self) -> pd.DataFrame:
        """For a run of several processes, a row per rank: its `status host steps samples`, and
        after its first step, its own seconds by phase and those spent `waiting` for the others."""
        rows = [
            {"status": own.status, "host": own.environment.get("host"), "steps": len(own.steps)}
            | {"samples": own.samples, **own_seconds(own)}
            for own in self._record.ranks
        ]
        return pd.DataFrame(rows, columns=RANK_COLUMNS).rename_axis("rank")

    @property
    def stages(self) -> pd.DataFrame:
        """By stage of `perfnb.images`: `threads`, and their seconds `busy blocked starved`."""
        stages = self._record.stages.copy()
        names = pd.Index(list(stages), name="stage")
        return pd.DataFrame(list(stages.values()), names, STAGE_COLUMNS)

    @property
    def kernels(self) -> pd.DataFrame:
        """What ran where, and why: `op device dtype layout ran why calls`."""
        rows = [(*use, calls) for use, calls in self._record.kernels.copy().items()]
        return pd.DataFrame(rows, columns=KERNEL_COLUMNS)

    @property
    def gauges(self) -> pd.DataFrame:
        """Memory, prefetch queue and cache counts, about once a second. NaN where not in use."""
        return pd.DataFrame(self._record.gauges.read()).astype({"step": "int64"})
