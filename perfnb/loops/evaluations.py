"""Decides whether model calls without gradients or in eval mode are validation or training."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfnb.loops.loader_passes import Pass


@dataclass
class PendingEvaluation:
    """Evaluation calls whose phase depends on what the loop does next."""

    root: int
    size: int
    forward: float = 0.0
    between: float = 0.0
    in_eval_mode: dict[int, bool] = field(default_factory=dict)
    samples: list[tuple[int, float, str]] = field(default_factory=list)


class ModelRoles:
    """Tracks, by id, which models are trained and which run without gradients."""

    def __init__(self) -> None:
        self.learners: set[int] = set()
        self.quiet: set[int] = set()  # the models that have run without gradients in this step
        self._quiet_before: set[int] = set()

    def next_step(self) -> None:
        if self._quiet_before or self.quiet:
            self._quiet_before, self.quiet = self.quiet, set()

    def validated(self, calls: PendingEvaluation, latest: Pass, has_stepped: bool) -> bool:
        """Whether the calls were validation. A teacher or generator run in every step is not."""
        for root, in_eval_mode in calls.in_eval_mode.items():
            is_occasional = has_stepped and root not in self._quiet_before
            if root in self.learners:
                if in_eval_mode or is_occasional:
                    return True
            # This is a copy with averaged weights, unless a batch is waiting to be trained on.
            elif in_eval_mode and is_occasional and not latest.is_fresh:
                return True
        return False
