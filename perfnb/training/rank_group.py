"""What a job needs from the other processes that train with it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class RankGroup(Protocol):
    """Every rank makes the same calls, except for `backward`, in the same order."""

    def begin_epoch(self, epoch: int) -> None: ...

    def sharing_gradients(
        self, optimizer: Optimizer, device: torch.device
    ) -> AbstractContextManager[None]:
        """Return the context in which `backward` and `combine` work."""

    def backward(self, loss: Tensor, samples: int, usual: int, is_last: bool) -> None:
        """Add the gradients of a batch's mean loss. Ranks may have different numbers of batches.

        `usual` is how many samples this rank expects in a step, and `is_last` says that the batch
        is known to end one.
        """

    def combine(self) -> int:
        """Make the gradients the mean over all ranks' samples, and return how many those are."""

    def align_buffers(self, model: nn.Module) -> None: ...

    def mean(self, own: float | None, phase: str) -> float | None:
        """Average the ranks' `Mean` values by sample count, or return None if there are none."""
