"""How groups differ: in their settings, and in where their time goes."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from perfnb.analysis.compare import module_times, statistics
from perfnb.analysis.compare.module_times import Change
from perfnb.analysis.compare.run_groups import Group, Study
from perfnb.analysis.compare.run_summary import RunSummary
from perfnb.analysis.compare.same_work import has_variable_shape

HARMLESS = ("trace", "seed", "repeats", "log_every", "directions")
"""Settings that may vary among the runs of one group."""
_BOOKKEEPING = ("trial", "candidates", "tuning", "input_size", "call")
_MEASURED = ("parameters", "input_shape")
"""A run that lacks one of these did not record it, which is no difference."""


def values(runs: Iterable[RunSummary], part: str, key: str) -> list[Any]:
    """Return the distinct values of a key in `config` or `environment`; None if missing."""
    # A trial can fail before its settings are known.
    found = [getattr(r, part).get(key) for r in runs if not r.failed or key in getattr(r, part)]
    if key in _MEASURED:
        found = [value for value in found if value is not None]
    return list({json.dumps(value, sort_keys=True): value for value in found}.values())


def differing(runs: Sequence[RunSummary], part: str) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in getattr(run, part))
    if any(map(has_variable_shape, runs)):
        keys.pop("input_shape", None)
    return [key for key in keys if key not in _BOOKKEEPING and len(values(runs, part, key)) > 1]


def settings(study: Study) -> list[tuple[str, list[list[Any]]]]:
    """Return each setting that differs, with its values in each group."""
    runs = [run for group in study.groups for run in group.shown]
    return [
        (key, [values(group.shown, part, key) for group in study.groups])
        for part in ("config", "environment")
        for key in differing(runs, part)
    ]


@dataclass(frozen=True)
class Waterfall:
    per: str
    """The work that the seconds are for, such as "128 samples"."""
    phases: list[Change]
    """They sum to the two groups' typical times."""
    modules: list[Change]
    """The largest changes first, and then the rest as one. Empty unless both sides have them."""

    @property
    def total(self) -> Change:
        _, before, after = zip(*self.phases, strict=True)
        return "all", sum(before), sum(after)


def waterfalls(study: Study, most: int) -> dict[Group, Waterfall]:
    """Break down the `most` candidates that differ most from the baseline, keeping their order."""
    ratios = {g: ratio for g in study.others if (ratio := study.verdicts[g.name].speedup) > 0}
    largest = sorted(ratios, key=lambda group: -max(ratios[group], 1 / ratios[group]))[:most]
    return {g: found for g in study.others if g in largest and (found := waterfall(study, g))}


def waterfall(study: Study, group: Group) -> Waterfall | None:
    sides, unit = (study.baseline, group), study.unit
    if study.of_benchmarks or not study.verdicts[group.name].speedup > 0:
        return None
    timed = [[run for run in side.counted if run.seconds[unit] > 0] for side in sides]
    scale, per = 1.0, unit
    if unit == "sample":  # scale to one step of the baseline, which is easier to read
        scale = max(1, round(timed[0][0].batch))
        per = "sample" if scale == 1 else f"{scale:,} samples"
    times = np.array([study.times(side) for side in sides]) if study.paired else None
    phases, modules = [], []
    for side, runs in zip(sides, timed, strict=True):
        sample = study.times(side)
        if times is not None:  # the rounds that the verdict rests on
            sample = sample[~np.isnan(times).any(axis=0)]
        means: dict[str, float] = defaultdict(float)
        for run in runs:
            share = run.seconds["sample"] / run.seconds["step"] if unit == "sample" else 1
            for phase, seconds in run.phases[unit].items():
                means[phase] += seconds * share
        total = scale * statistics.typical(sample)
        phases.append({phase: total * s / sum(means.values()) for phase, s in means.items()})
        # A module's time is that of a typical step, which has a full batch.
        batches = [max(1, run.batch) if unit == "sample" else 1 for run in runs]
        factors = [(run.modules, scale / n) for run, n in zip(runs, batches, strict=True)]
        modules.append(module_times.mean([] if unit == "run" else factors))
    by_phase = [change for change in module_times.side_by_side(*phases) if any(change[1:])]
    return Waterfall(per, by_phase, module_times.changes(*modules))
