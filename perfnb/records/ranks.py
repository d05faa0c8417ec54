"""Each rank's own time, apart from its waits for the others."""

from __future__ import annotations

import math

from perfnb.records.record import STEP_PHASES, Record

OWN_PHASES = (*STEP_PHASES[:-1], "validation", "other")


def own_seconds(rank: Record) -> dict[str, float]:
    """Return the seconds in each of OWN_PHASES, and `waiting`, which is NaN if unknown.

    The first step, in which ranks are still starting up, is left out.
    """
    seconds = rank.steps.totals(start=1) | {"validation": rank.seconds["validation"]}
    found = {phase: seconds[phase] - rank.waits.get(phase, 0.0) for phase in OWN_PHASES}
    # A wait between two calls is noted under `other`, but may be booked under their phase.
    for phase in ("validation", "optimizer", "forward", "backward"):
        moved = min(max(0.0, -found["other"]), max(0.0, found[phase]))
        found[phase], found["other"] = found[phase] - moved, found["other"] + moved
    waiting = sum(rank.waits.values()) if rank.waits else math.nan
    return {phase: max(0.0, s) for phase, s in found.items()} | {"waiting": waiting}
