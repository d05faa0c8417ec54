"""Whether a change leaves a job's first losses as they were."""

from __future__ import annotations

import math
from functools import partial

from perfnb.speedups.base import Effect
from perfnb.tuning.bench import Choice
from perfnb.tuning.changes import Change
from perfnb.tuning.workbench import Workbench

Losses = list[float]

SAME, ROUNDING, COARSE = 1e-5, 1e-3, 5e-2
"""How far a change's losses may be from those without it, as a share of the largest."""
_MARGIN = 4
"""A change may differ by this many times as much as a trial that changes nothing."""
_FLOAT32_NUDGE = 1e-6
_UNCHECKED = "the loss differs from run to run, so it cannot be checked"


def gaps(ours: Losses, theirs: Losses) -> list[float]:
    """The difference at each step that both have, as a share of the largest loss."""
    pairs = list(zip(ours, theirs, strict=False))
    scale = max((abs(b) for _, b in pairs if math.isfinite(b)), default=0)

    def gap(a: float, b: float) -> float:
        if a == b or (math.isnan(a) and math.isnan(b)):
            return 0.0
        return abs(a - b) / scale if scale and math.isfinite(a - b) else math.inf

    return [gap(a, b) for a, b in pairs]


def _leading(found: list[float], most: float) -> int:
    return next((at for at, gap in enumerate(found) if gap > most), len(found))


def _noise(first: Losses, second: Losses) -> list[float]:
    """The gaps between identical trials, which a GPU leaves, for as long as they are small."""
    found = gaps(first, second)
    return found[: _leading(found, ROUNDING / _MARGIN)] if found[0] <= SAME else []


class LossCheck:
    """Compares losses. `first` and `second`, from two trials of the baseline, show their noise."""

    def __init__(self, bench: Workbench, first: Losses, second: Losses) -> None:
        self._bench = bench
        self._noise = _noise(first, second)
        self._on_kept_batches = not self._noise
        self._calibrated = not self._on_kept_batches
        rounding = ROUNDING if bench.job.device.type == "cpu" else 10 * ROUNDING  # cuDNN's TF32
        self._tolerances = {Effect.EXACT: SAME, Effect.LOADING: SAME, Effect.ROUNDING: rounding}
        self._horizons: dict[float, int] = {}

    def agrees_without_dropout(self, change: Change, before: Choice, deadline: float) -> bool:
        """For a change that draws other dropout masks: whether the first loss is the same."""
        first = partial(self._bench.losses, count=1, deadline=deadline, kept=True, dropout=False)
        gap = gaps(first({**before, **change.options}), first(before))[0]
        return gap <= self._tolerances.get(change.effect, COARSE)

    def objection(
        self, change: Change, before: Choice, ours: Losses, theirs: Losses, deadline: float
    ) -> str | None:
        """`theirs` are the losses under `before`, and `ours` those with the change on top."""
        allowed = self._tolerances.get(change.effect, COARSE)
        losses = partial(
            self._bench.losses, count=len(theirs), deadline=deadline, kept=self._on_kept_batches
        )
        if self._on_kept_batches:
            if change.effect is Effect.EXACT:
                return None
            if change.effect is Effect.LOADING:
                return _UNCHECKED
            if self._noise or not self._calibrated:
                theirs = losses(before)
            if not self._calibrated:
                self._noise, self._calibrated = _noise(losses(before), theirs), True
            if not self._noise:
                return f"{_UNCHECKED}; seed what the step draws from"
            ours = losses({**before, **change.options})
        found = gaps(ours, theirs)[: len(self._noise)]
        if change.options.get("precision") == "float16" and all(map(math.isfinite, ours)):
            found = found[:1]  # a GradScaler skips its first steps, until it has found its scale
        tolerance = max(allowed, _MARGIN * max(self._noise))
        if (agreeing := _leading(found, tolerance)) == len(found):
            return None
        if agreeing and allowed > SAME:
            # A deep network can turn a difference of rounding into a tenth of the loss in five
            # steps. So we rerun with slightly perturbed weights, and compare until that diverges.
            if allowed not in self._horizons:
                nudge = _FLOAT32_NUDGE if allowed <= ROUNDING else allowed / 10
                control = gaps(losses(before, nudge=nudge), theirs)
                self._horizons[allowed] = _leading(control, tolerance / _MARGIN)
            if agreeing >= self._horizons[allowed]:
                return None
        pair = f"{ours[agreeing]:.6g} for {theirs[agreeing]:.6g}"
        return f"it computes another loss ({pair})"
