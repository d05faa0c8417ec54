"""What a job needs from the other processes that train with it."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor, nn


class RankGroup(Protocol):
    """Every rank makes the same calls in the same order."""

    def begin_epoch(self, epoch: int) -> None: ...

    def combine(self, parameters: list[Tensor], samples: int, divisor: int) -> int:
        """Make the gradients the mean over all ranks' samples, and return how many those are.

        On entry they are the sum over this rank's `samples`, divided by `divisor`.
        """

    def align_buffers(self, model: nn.Module) -> None: ...

    def mean(self, own: float | None, phase: str) -> float | None:
        """Average the ranks' `Mean` values by sample count, or return None if there are none."""
