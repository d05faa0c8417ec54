"""The check behind `fail_if_slower`. Every candidate must be proven to be within the limit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain

from perfnb.analysis.compare import bench_times, same_training, warning_messages
from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.run_groups import Study
from perfnb.errors import PerfnbError
from perfnb.records.record import Record


class Regression(PerfnbError):
    """A slowdown beyond `fail_if_slower` is proven."""

    exit_status = 1


def enforce(result: Comparison, limit: float) -> None:
    """Raise `Regression` for a proven slowdown, and `PerfnbError` if the runs cannot tell."""
    source, overall = result._source, result._verdicts()
    verdicts = dict(list(overall.items())[1:]) | result._case_verdicts()
    if isinstance(source, Study):
        _refuse(_unlike(source))
        lost, more = _lost_runs(source), "Add runs of both sides, in turns"
    else:
        lost, more = _lost_rounds(source), "Run it with more repeats"
    if slower := {name: found for name, found in verdicts.items() if found.is_over(limit)}:
        name, worst = min(slower.items(), key=lambda item: item[1].speedup)
        others = f", and {len(slower) - 1} more are over it" if len(slower) > 1 else ""
        raise Regression(
            f"Regression: {name} takes {1 / worst.speedup - 1:.1%} longer than the baseline (at "
            f"least {1 / worst.high - 1:.1%}); the limit is {100 * limit:g}%{others}."
        )
    _refuse(lost)
    if len(overall) < 2:
        raise PerfnbError("fail_if_slower has nothing to check; name a candidate too.")
    _refuse(
        f"{name} and the baseline need at least two timings each to tell a change from noise. "
        f"{more}; five or more are best."
        for name, found in verdicts.items()
        if math.isnan(found.low)
    )
    name, worst = min(verdicts.items(), key=lambda item: item[1].low)
    if not worst.is_within(limit):
        raise PerfnbError(
            f"Too noisy to pass. {name} takes {1 / worst.speedup:.3g}× the baseline's time, and "
            f"perhaps up to {1 / worst.low if worst.low else math.inf:.3g}×, where the limit is "
            f"{1 + limit:.4g}×. {more}, use a quieter machine, or raise the limit."
        )


def _refuse(obstacles: Iterator[str]) -> None:
    if obstacle := next(obstacles, None):
        raise PerfnbError(f"Speed not checked. {obstacle}")


def _unlike(study: Study) -> Iterator[str]:
    """Yield the reasons why the two sides are not the same job on the same machine."""
    if study.passed_over:
        yield f"The baseline {study.passed_over.name} failed or diverged. Fix it and run it again."
    for group in study.others:
        for caveat in study.caveats(group):
            if caveat.label != same_training.LOWER_LOSS:
                yield f"{caveat.figures}. {caveat.remedy}"
    if hardware := warning_messages.different_hardware(study):
        yield f"The runs used different hardware ({hardware}). Run both sides on one machine."


def _lost_runs(study: Study) -> Iterator[str]:
    """Yield the missing or mixed runs that could hide a regression from the verdicts."""
    for group in study.groups:
        if unfinished := [run for run in group.runs if run.status != "finished"]:
            last = unfinished[-1]
            yield (
                f"{len(unfinished)} of the {len(group.runs)} runs of {group.name} did not finish "
                f"({last.id}: {last.status}). Fix the cause, and then delete those runs or run "
                "again under a new name."
            )
        yield from _failed_calls([t for run in group.runs for t in run.timed], f" of {group.name}")
        if not study.of_benchmarks and not all(r.seconds[study.unit] > 0 for r in group.runs):
            yield f"A run of {group.name} was too short to time. Give every run more steps."
        # A baseline may span several commits; a candidate's older commits would dilute its newest.
        allowed = ("git_commit",) if group is study.baseline else ()
        if mixed := [key for key in warning_messages.mixed_settings(group) if key not in allowed]:
            yield (
                f"The runs of {group.name} differ among themselves in {mixed[0]}. Give each "
                "set-up its own name, or choose runs by id."
            )
    in_baseline = {(t.case, t.name) for run in study.baseline.counted for t in run.timed}
    for case, name in study.unmatched:
        if (case, name) in in_baseline:
            yield f"Not every benchmark timed {case} | {name}. Time the same cases on both sides."


def _lost_rounds(record: Record) -> Iterator[str]:
    if record.status != "finished":
        yield f"The benchmark {record.name} did not finish ({record.status}). Run it to the end."
    yield from _failed_calls(chain(*bench_times.read_cases(record).values()), "")


def _failed_calls(calls: Iterable[bench_times.Timed], whose: str) -> Iterator[str]:
    for timed in (timed for timed in calls if timed.error):
        yield f"{timed.name}{whose} failed ({timed.error}). Fix it and run it again."
