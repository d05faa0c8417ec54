"""`prefetch="auto"`: decide from a run's own first batches whether a thread is safe and pays."""

from __future__ import annotations

import statistics
from collections.abc import Generator
from dataclasses import dataclass

WATCHED = 3
"""Batches loaded inline before anything is decided, not counting each epoch's first."""
TRIAL = 10
"""Batches timed with a thread, and then without, when watching does not settle it."""
_SETTLE = 3
_NEGLIGIBLE_SHARE = 0.03
_NEGLIGIBLE_SECONDS = 100e-6
_BLOCKING_SECONDS = 1e-3
_REQUIRED_GAIN = 1.05


@dataclass(frozen=True)
class Timing:
    """One batch, in seconds."""

    load: float
    blocked: float
    """The part of `load` in which the thread was not computing."""
    step: float
    hazard: str | None = None


@dataclass(frozen=True)
class Choice:
    threaded: bool
    reason: str


def decide(has_workers: bool) -> Generator[bool, Timing, Choice]:
    """Yields whether to load the next batch on a thread, is sent how that went, and concludes."""
    watched = yield from _timed(False, WATCHED)
    load = statistics.fmean(t.load for t in watched)
    step = statistics.median(t.step for t in watched)
    share = load / (load + step)
    cost = (
        f"loading takes {load * 1e3:.2g} ms a batch"
        if load < 0.01
        else (f"loading takes {load * 1e3:.0f} ms a batch")
    )
    if share < _NEGLIGIBLE_SHARE or load < _NEGLIGIBLE_SECONDS:
        return Choice(False, f"{cost} ({share:.1%} of the time), too little for a thread to pay")
    if hazard := watched[-1].hazard:
        gain = (load + step) / max(load, step)
        return Choice(False, f"{hazard}. This gives up a speed-up of at most {gain:.2f}×")
    blocked = statistics.median(t.blocked for t in watched)
    if not has_workers and blocked > max(_BLOCKING_SECONDS, load / 2):
        return Choice(True, f"{cost}, mostly blocked, which a thread overlaps with the step")

    # Inline is timed again, and last, so that warm-up cannot flatter the thread.
    threaded = yield from _cycle(True)
    inline = yield from _cycle(False)
    gain = inline / threaded
    return Choice(
        gain >= _REQUIRED_GAIN, f"{cost}, and a thread ran at {gain:.2f}× in a short trial"
    )


def _timed(threaded: bool, count: int) -> Generator[bool, Timing, list[Timing]]:
    timings = []
    for _ in range(count):
        timings.append((yield threaded))
    return timings


def _cycle(threaded: bool) -> Generator[bool, Timing, float]:
    timings = yield from _timed(threaded, _SETTLE + TRIAL)  # the queue fills or drains first
    return statistics.fmean(t.load + t.step for t in timings[_SETTLE:])
