"""The sentences of `Comparison.warnings`. Commands in them are in backticks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from perfnb.analysis.compare import retesting
from perfnb.analysis.compare.differences import HARMLESS, differing, values
from perfnb.analysis.compare.run_groups import Group, Study
from perfnb.analysis.compare.run_summary import RunSummary
from perfnb.errors import listed

_HARDWARE = ("cpu", "cores", "device")
_DATA = ("data", "mean", "std")
_SOFTWARE = ("git_commit", "torch", "threads")
_COARSE_UNITS = {
    "step": "Some runs counted no samples, so this compares the time of a step.",
    "run": "Some runs have too few steps, so this compares wall time, with set-up and warm-up in "
    "it.",
}


def warnings_about(study: Study) -> list[str]:
    caveats = (caveat for group in study.others for caveat in study.caveats(group))
    found = list(dict.fromkeys(f"{caveat.figures}. {caveat.remedy}" for caveat in caveats))
    if study.passed_over:
        found.append(
            f"{study.passed_over.name} failed or diverged, so the baseline is "
            f"{study.baseline.name}, the first that worked."
        )
    found += [sentence for group in study.groups for sentence in _about(group, study)]
    data = _first_mixed(study, "config", _DATA) or _mixed_epochs(study.counted)
    for what, figures in (("hardware", different_hardware(study)), ("data", data)):
        if figures:
            found.append(
                f"The runs used different {what} ({figures}), which alone can change their speed."
            )
    if study.counted and study.unit in _COARSE_UNITS:
        found.append(_COARSE_UNITS[study.unit])
    if any(run.kind == "trace" for run in study.counted):
        found.append(
            "An imported trace includes the profiler's overhead. Its steps are timed on the host, "
            "which may have run ahead of the GPU; its own report says if it did."
        )
    if study.of_benchmarks and study.unmatched:
        labels = listed((f"{case} | {name}" for case, name in study.unmatched), 4)
        found.append(f"Not every benchmark timed these, so they are left out: {labels}.")
    return [*found, *_order(study), *_untested(study)]


def different_hardware(study: Study) -> str | None:
    return _first_mixed(study, "environment", _HARDWARE)


def mixed_settings(group: Group) -> list[str]:
    """Return the settings and software versions that differ among a group's own runs."""
    mixed = [key for key in differing(group.counted, "config") if key not in HARMLESS]
    mixed += [key for key in differing(group.counted, "environment") if key in _SOFTWARE]
    return list(dict.fromkeys(mixed))


def _first_mixed(study: Study, part: str, keys: Iterable[str]) -> str | None:
    # `train` records a loader's class, where a run of the user's own loop records its dataset's.
    unknown = (
        (None, "DataLoader") if any(r.config.get("profile") for r in study.counted) else (None,)
    )
    for key in keys:
        if len(known := [v for v in values(study.counted, part, key) if v not in unknown]) > 1:
            return f"{key}: {listed(map(str, known), 4)}"
    return None


def _mixed_epochs(runs: list[RunSummary]) -> str | None:
    """List the epoch sizes if they differ by more than a dropped last batch explains."""
    known = [run for run in runs if run.epoch_samples > 0 and run.batch > 0]
    sizes = sorted({round(run.epoch_samples) for run in known})
    differ = sizes and sizes[-1] - sizes[0] >= max(1, *(run.batch for run in known))
    return f"samples in an epoch: {listed(map(str, sizes), 4)}" if differ else None


def _about(group: Group, study: Study) -> Iterator[str]:
    left_out = [run for run in group.runs if run not in group.counted]
    for status in dict.fromkeys(run.status for run in left_out):
        runs = [run for run in left_out if run.status == status]
        why = "without times" if status == "finished" else status
        errors = runs[-1].error, *(timed.error for timed in runs[-1].timed)
        error = next(filter(None, errors), "").partition("\n")[0]
        error = error and f" {error}"
        yield f"{group.name}: left out {len(runs)} of {len(group.runs)} runs ({why}).{error}"
    if group.counted and (status := group.counted[0].status) != "finished":
        yield f"{group.name} did not finish ({status}); its time is that of the part that ran."
    short = not study.of_benchmarks and sum(not r.seconds[study.unit] > 0 for r in group.counted)
    if short:
        yield f"{group.name}: left out {short} of {len(group.runs)} runs (too short to time)."
    if mixed := mixed_settings(group):
        yield (
            f"The runs of {group.name} differ among themselves in {listed(mixed, 4)}; "
            "give each set-up its own name, or choose runs by id."
        )


def _order(study: Study) -> Iterator[str]:
    apart = [
        group.name
        for group in study.others
        if study.verdicts[group.name].word not in ("untested", "failed")
        and not _interleaved(study.baseline.counted, group.counted)
    ]
    if apart and not study.paired:
        remedy = "`perfnb.bench` with a dict of callables" if study.of_benchmarks else "A sweep"
        yield (
            f"The runs of {listed(apart, 4)} were not interleaved with those of "
            f"{study.baseline.name}, so a change in the machine's load or heat reads as a "
            f"difference. {remedy} interleaves them."
        )


def _interleaved(first: list[RunSummary], second: list[RunSummary]) -> bool:
    """Whether the sides took turns at least about half as often as a shuffle would make them."""
    order = sorted([(run.started, 0) for run in first] + [(run.started, 1) for run in second])
    turns = sum(a[1] != b[1] for a, b in itertools.pairwise(order))
    return turns >= max(2, min(len(first), len(second)) / 2)


def _untested(study: Study) -> Iterator[str]:
    groups = [g for g in study.others if study.verdicts[g.name].word == "untested"]
    if groups and study.baseline.counted:
        advice = retesting.advice([study.baseline, *groups])
        yield f"One run on a side cannot tell a change from noise. {advice}"
