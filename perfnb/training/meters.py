"""Means weighted by samples, summed on the device so that a step never waits for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from perfnb.records.record import Mean


def top_k_hits(scores: Tensor, targets: Tensor, k: int) -> Tensor:
    """How many rows of `scores` have their target among the k highest."""
    if k == 1:
        return (scores.argmax(1) == targets).sum()
    return (scores.topk(k, sorted=False).indices == targets[:, None]).sum()


def _plus(total: Any, value: Any, weight: int = 1) -> Any:
    if not isinstance(value, Tensor):
        return total + value * weight
    if not isinstance(total, Tensor):  # float64, or a long epoch's sum would stop growing
        total = torch.full((), total, dtype=torch.float64, device=value.device)
    return total.add_(value, alpha=weight)


class Meters:
    """The meters of one phase of one epoch."""

    def __init__(self) -> None:
        self._window: dict[str, list[Any]] = {}
        self._phase: dict[str, list[float]] = {}

    def add(self, name: str, mean: Any, samples: int) -> None:
        """Count a batch's mean, a number or a detached tensor, once for each of its samples."""
        sums = self._window.setdefault(name, [0.0, 0.0])
        sums[:] = _plus(sums[0], mean, samples), _plus(sums[1], samples)

    def add_accuracy(self, prefix: str, scores: Any, targets: Any, ignored: int = -100) -> None:
        """Top-1 and top-5, where they mean something: N×classes scores and N class numbers."""
        if not (
            isinstance(scores, Tensor)
            and isinstance(targets, Tensor)
            and scores.ndim == 2
            and scores.shape[1] > 1
            and targets.shape == scores.shape[:1]
            and not targets.is_floating_point()
        ):
            return
        scores = scores.detach()
        if 0 <= ignored < scores.shape[1]:
            targets = targets.long().masked_fill(targets == ignored, -1)  # which never scores a hit
            ignored = -1
        counted = (targets.long() != ignored).sum()
        for name, k in (("accuracy", 1), ("top5", 5)):
            if k < scores.shape[1]:
                sums = self._window.setdefault(prefix + name, [0.0, 0.0])
                sums[:] = _plus(sums[0], top_k_hits(scores, targets, k)), _plus(sums[1], counted)

    def window_means(self) -> dict[str, float]:
        """The means since this was last called. On CUDA it waits for the device."""
        window = {name: (float(total), float(n)) for name, (total, n) in self._window.items()}
        self._window.clear()
        for name, (total, n) in window.items():
            sums = self._phase.setdefault(name, [0.0, 0.0])
            sums[:] = sums[0] + total, sums[1] + n
        return {name: Mean.of(total, n) for name, (total, n) in window.items() if n}

    def phase_means(self) -> dict[str, float]:
        self.window_means()
        return {name: Mean.of(total, n) for name, (total, n) in self._phase.items() if n}
