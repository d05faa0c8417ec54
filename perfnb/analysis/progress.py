"""How far a run has come."""

from __future__ import annotations

import math

from perfnb.records.record import Record, warm_up_steps

STOPPED = "stopped"
"""The topic of the note that a run gets when `steps` or `seconds` ends the user's code."""


def epoch(record: Record) -> int:
    """Return the epoch of the last finished step."""
    steps = len(record.steps)
    return int(record.steps.read(steps - 1)["epoch"][0]) if steps else 1


def was_stopped(record: Record) -> bool:
    return STOPPED in record.notes


def last_step(record: Record) -> int | None:
    """Return the number of steps after which the loop, or its `steps` limit, ends the run."""
    limit = record.config.get("steps") if record.config.get("profile") else None
    return min(filter(None, (record.planned_steps, limit)), default=None)


def fraction_done(record: Record) -> float | None:
    if record.status == "finished":
        return 1.0
    ends = (len(record.steps), last_step(record)), (record.wall, record.config.get("seconds"))
    return max((min(1.0, done / end) for done, end in ends if end), default=None)


def seconds_left(record: Record) -> float | None:
    """Estimate the time left from the pace since warm-up, including validation and overhead."""
    steps, last = len(record.steps), last_step(record)
    if record.status != "running" or last is None or steps < 2:
        return None
    skipped = warm_up_steps(steps)
    warm_up = float(record.steps.read(0, skipped)["wall"].sum())
    pace = (record.wall - record.seconds["setup"] - warm_up) / (steps - skipped)
    allowed: float = record.config.get("seconds", math.inf) - record.wall
    return max(0, min((last - steps) * pace, allowed))


def whole_run_seconds(record: Record) -> float | None:
    """Project how long the user's code would take if nothing cut it short.

    Validation counts only after two whole epochs, since one pass before training, or none yet,
    says little about the rest.
    """
    steps, planned = len(record.steps), record.planned_steps or 0
    is_cut_short = record.status in ("running", "interrupted") or was_stopped(record)
    # A tune run's steps mix the set-ups that it tried.
    if not record.config.get("profile") or record.kind == "tune" or not is_cut_short:
        return None
    unsteady = record.unsteady_steps()
    if planned <= steps or len(unsteady) == steps:
        return None
    steady = record.step_seconds - float(record.steps.pick(unsteady)["wall"].sum())
    pace = steady / (steps - len(unsteady))
    if epoch(record) > 2:
        pace += record.seconds["validation"] / steps
    return record.wall + (planned - steps) * pace
