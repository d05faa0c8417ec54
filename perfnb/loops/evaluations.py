"""Model calls without gradients or in eval mode: validation, or a part of training?"""

from __future__ import annotations

from dataclasses import dataclass, field

from perfnb.loops.loader_passes import Pass


@dataclass
class Undecided:
    """Such calls, until what follows them tells."""

    root: int
    size: int
    forward: float = 0.0
    between: float = 0.0
    in_eval_mode: dict[int, bool] = field(default_factory=dict)
    samples: list[tuple[int, float, str]] = field(default_factory=list)


class Models:
    """What each model has been seen to do."""

    def __init__(self) -> None:
        self.learners: set[int] = set()
        self.quiet: set[int] = set()
        """Those that have run without gradients in this step."""
        self._quiet_before: set[int] = set()

    def next_step(self) -> None:
        if self._quiet_before or self.quiet:
            self._quiet_before, self.quiet = self.quiet, set()

    def validated(self, calls: Undecided, latest: Pass, has_stepped: bool) -> bool:
        """A teacher, or a generator that runs every step, is training."""
        for root, in_eval_mode in calls.in_eval_mode.items():
            is_occasional = has_stepped and root not in self._quiet_before
            if root in self.learners:
                if in_eval_mode or is_occasional:
                    return True
            # A copy with averaged weights, unless a batch is waiting to be trained on.
            elif in_eval_mode and is_occasional and not latest.is_fresh:
                return True
        return False
