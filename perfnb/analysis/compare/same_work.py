"""Whether two groups of runs did the same work: model size, input shape and amount of work.

A run that did not record one of these is ignored for it, because unknown is not a difference.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from perfnb.analysis.compare import statistics
from perfnb.analysis.compare.run_summary import Runs, RunSummary

_PARAMETER_TOLERANCE = 1.01
"""For a model whose size varies between runs of one job, as with a sampled vocabulary."""
_LENGTH_TOLERANCE = 1.05
"""For inputs of variable length, whose mean depends on the order of the samples."""
_LENGTH_TOLERANCE_OF_ONE_RUN = 1.5


def differences(baseline: Runs, candidate: Runs, unit: str) -> list[str]:
    """Describe each difference, the candidate's figure first. Times are per `unit` of work."""
    sides = candidate, baseline
    return [*_parameters(*sides), *_inputs(*sides), *_amounts(*sides, unit), *_consumer(*sides)]


def has_variable_shape(run: RunSummary) -> bool:
    """Whether the inputs vary in shape, so that `input_shape` describes only the first batch."""
    shape, size = run.config.get("input_shape"), run.config.get("input_size")
    return shape is not None and size is not None and not math.isclose(math.prod(shape), size)


def _known(runs: Runs, key: str) -> list[Any]:
    return [run.config[key] for run in runs if run.config.get(key)]


def _ratio(first: Sequence[float], second: Sequence[float]) -> float:
    low, high = sorted([np.mean(first), np.mean(second)])
    return float(high / low)


def _parameters(*sides: Runs) -> Iterator[str]:
    ours, theirs = (_known(side, "parameters") for side in sides)
    if ours and theirs:
        is_constant = len(set(ours)) == len(set(theirs)) == 1
        if _ratio(ours, theirs) > (1 if is_constant else _PARAMETER_TOLERANCE):
            yield f"{np.mean(ours):,.0f} parameters against {np.mean(theirs):,.0f}"


def _inputs(*sides: Runs) -> Iterator[str]:
    if not any(has_variable_shape(run) for side in sides for run in side):
        shapes = [sorted(set(map(tuple, _known(side, "input_shape")))) for side in sides]
        if all(shapes) and shapes[0] != shapes[1] and min(map(len, shapes)) == 1:
            ours, theirs = (" or ".join("×".join(map(str, s)) for s in side) for side in shapes)
            yield f"inputs of shape {ours} against {theirs}"
            return
    sizes = [_known(side, "input_size") for side in sides]
    if not all(sizes):
        return
    short, long = sorted(range(2), key=lambda side: np.mean(sizes[side]))
    tolerance = _LENGTH_TOLERANCE
    if min(map(len, sizes)) < 2:
        tolerance = _LENGTH_TOLERANCE_OF_ONE_RUN
    elif not statistics.exceeds(np.log(sizes[long]), np.log(sizes[short])):
        return
    if any(map(has_variable_shape, sides[long])):
        # A batch is padded to its longest sample, so k times the batch pads up to k times as far.
        batches = [_batches(sides[side]) for side in (long, short)]
        if all(batches):
            tolerance *= max(1.0, float(np.mean(batches[0]) / np.mean(batches[1])))
    if _ratio(*sizes) > tolerance:
        yield f"{np.mean(sizes[0]):,.0f} input elements a sample against {np.mean(sizes[1]):,.0f}"


def _batches(runs: Runs) -> list[float]:
    return [run.batch for run in runs if run.batch > 0] or _known(runs, "batch_size")


def _amounts(ours: Runs, theirs: Runs, unit: str) -> Iterator[str]:
    """Times per step or per run compare only if both sides did as much work in that unit."""
    if unit == "step":
        what, amounts = "samples a step", [_batches(ours), _batches(theirs)]
    elif unit == "run":
        counted = all(run.samples for run in (*ours, *theirs))
        what = "samples" if counted else "steps"
        amounts = [[getattr(run, what) for run in side] for side in (ours, theirs)]
    else:
        return
    if all(amounts):
        first, second = (float(np.median(side)) for side in amounts)
        if not math.isclose(first, second, rel_tol=_LENGTH_TOLERANCE - 1):
            yield f"{first:,.0f} {what} against {second:,.0f}"


def _consumer(*sides: Runs) -> Iterator[str]:
    """Compare what the ingest benchmark did with each batch."""
    ours, theirs = (sorted(set(_known(side, "consumer"))) for side in sides)
    if ours and theirs and ours != theirs:
        yield f"the consumer {' or '.join(ours)} against {' or '.join(theirs)}"
