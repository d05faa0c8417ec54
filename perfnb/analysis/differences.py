"""How groups differ: in their settings, and in where their time goes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from perfnb.analysis import statistics
from perfnb.analysis.digest import Digest
from perfnb.analysis.study import Group, Study

_BOOKKEEPING = ("trial", "candidates", "tuning")
_MODULES_SHOWN = 6


def values(runs: Iterable[Digest], part: str, key: str) -> list[Any]:
    """The distinct values of a key of `config` or `environment`; None where a run lacks it."""
    # A trial can fail before its settings are known.
    found = (getattr(r, part).get(key) for r in runs if not r.failed or key in getattr(r, part))
    return list({json.dumps(value, sort_keys=True): value for value in found}.values())


def differing(runs: Sequence[Digest], part: str) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in getattr(run, part))
    return [key for key in keys if key not in _BOOKKEEPING and len(values(runs, part, key)) > 1]


def shown_runs(group: Group) -> Sequence[Digest]:
    """A group with nothing to count still has settings, and curves up to where it failed."""
    return group.counted or group.runs


def settings(study: Study) -> list[tuple[str, list[list[Any]]]]:
    """Each key that is not the same throughout, with its values in each group."""
    runs = [run for group in study.groups for run in shown_runs(group)]
    return [
        (key, [values(shown_runs(group), part, key) for group in study.groups])
        for part in ("config", "environment")
        for key in differing(runs, part)
    ]


Change = tuple[str, float, float]
"""A phase or a module, with its seconds in the baseline and in the other group."""


@dataclass(frozen=True)
class Waterfall:
    per: str
    """The work that the seconds are for, such as "128 samples"."""
    phases: list[Change]
    """They sum to the two groups' typical times."""
    modules: list[Change]
    """The largest changes first, and then the rest as one. Empty unless both sides have them."""


def waterfall(study: Study, group: Group) -> Waterfall | None:
    sides, unit = (study.baseline, group), study.unit
    if study.of_benchmarks or not study.verdicts[group.name].speedup > 0:
        return None
    timed = [[run for run in side.counted if run.seconds[unit] > 0] for side in sides]
    scale, per = 1.0, unit
    if unit == "sample":  # as for one of the baseline's steps, which is how people think of it
        scale = max(1, round(timed[0][0].batch))
        per = "sample" if scale == 1 else f"{scale:,} samples"
    times = np.array([study.times(side) for side in sides]) if study.paired else None
    phases, modules = [], []
    for side, runs in zip(sides, timed, strict=True):
        sample = study.times(side)
        if times is not None:  # the rounds that the verdict rests on
            sample = sample[~np.isnan(times).any(axis=0)]
        means = _mean([_per_unit(run.phases[unit], run, unit) for run in runs])
        total = scale * statistics.typical(sample)
        phases.append({phase: total * s / sum(means.values()) for phase, s in means.items()})
        own = _mean([_per_unit(run.modules, run, unit) for run in runs if run.modules])
        modules.append({} if unit == "run" else {name: scale * s for name, s in own.items()})
    return Waterfall(per, _changes(*phases), _largest(_changes(*modules)) if all(modules) else [])


def _per_unit(per_step: dict[str, float], run: Digest, unit: str) -> dict[str, float]:
    share = run.seconds["sample"] / run.seconds["step"] if unit == "sample" else 1
    return {name: seconds * share for name, seconds in per_step.items()}


def _mean(tables: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: sum(table.get(name, 0) for table in tables) / len(tables) for name in names}


def _changes(before: dict[str, float], after: dict[str, float]) -> list[Change]:
    changes = ((name, before.get(name, 0.0), after.get(name, 0.0)) for name in before | after)
    return [change for change in changes if change[1] or change[2]]


def _largest(changes: list[Change]) -> list[Change]:
    changes = sorted(changes, key=lambda change: -abs(change[2] - change[1]))
    if len(changes) <= _MODULES_SHOWN + 1:
        return changes
    _, before, after = zip(*changes[_MODULES_SHOWN:], strict=True)
    return [*changes[:_MODULES_SHOWN], (f"{len(before)} other modules", sum(before), sum(after))]
