"""How far a run has come."""

from __future__ import annotations

from perfnb.records.record import Record, warm_up_steps


def epoch(record: Record) -> int:
    """Return the epoch of the last finished step."""
    steps = len(record.steps)
    return int(record.steps.read(steps - 1)["epoch"][0]) if steps else 1


def fraction_done(record: Record) -> float | None:
    if record.status == "finished":
        return 1.0
    return min(1.0, len(record.steps) / record.planned_steps) if record.planned_steps else None


def seconds_left(record: Record) -> float | None:
    """Estimate the time left from the pace since warm-up, including validation and overhead."""
    steps = len(record.steps)
    if record.status != "running" or record.planned_steps is None or steps < 2:
        return None
    skipped = warm_up_steps(steps)
    warm_up = float(record.steps.read(0, skipped)["wall"].sum())
    pace = (record.wall - record.seconds["setup"] - warm_up) / (steps - skipped)
    return max(0, record.planned_steps - steps) * pace
