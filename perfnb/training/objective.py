"""Computes the loss of a batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from perfnb.data.trees import sample_count
from perfnb.errors import PerfnbError

_LABELS = ("label", "labels", "target", "y")
_NOT_BATCHES = "The data gives single samples, not batches; wrap it in a DataLoader."


class Objective:
    """`step(model, batch)` if the user gave one, or else `loss(model(input), target)`.

    A model that takes `labels`, as Hugging Face's do, is given a dict batch and has its own loss.
    """

    def __init__(
        self, loss: Callable[..., Any] | None, step: Callable[..., Any] | None, model: Any = None
    ) -> None:
        for name, value, form in (
            ("loss", loss, "loss(output, target), such as nn.MSELoss()"),
            ("step", step, "step(model, batch) that returns the loss"),
        ):
            if value is not None and (not callable(value) or isinstance(value, type)):
                raise PerfnbError(f"{name} is {value!r}; give a callable {form}.")
        if loss is not None and step is not None:
            raise PerfnbError("step computes the loss itself; pass loss or step, not both.")
        self.ignore_index: int = getattr(loss, "ignore_index", -100)
        self.loss = loss
        self._step = step
        self._targets_checked = False
        self.has_own_loss = loss is None and _takes_labels(model)

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, int, Any, Any]:
        """The loss, the number of samples, and the scores and targets if they are known."""
        scores = targets = None
        if isinstance(batch, Mapping) and any(_is_scalar(batch[k]) for k in _LABELS if k in batch):
            raise PerfnbError(_NOT_BATCHES)
        if self._step is not None:
            loss = self._step(model, batch)
        elif isinstance(batch, tuple | list) and len(batch) == 2:
            inputs, targets = batch
            if _is_scalar(targets):
                raise PerfnbError(_NOT_BATCHES)
            output = model(inputs)
            scores = getattr(output, "logits", output)
            loss = self.loss(output, targets) if self.loss else self._default(scores, targets)
        elif self.has_own_loss and isinstance(batch, Mapping) and "labels" in batch:
            output = model(**batch)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            loss = loss[0] if isinstance(loss, tuple) else loss
            scores, targets = getattr(output, "logits", None), batch["labels"]
            return _checked(loss), sample_count(batch), scores, targets
        else:
            raise PerfnbError(
                f"A batch is a {type(batch).__name__}, not an (input, target) pair; pass "
                "step=lambda model, batch: ... to compute its loss, or wrap whole tensors in a "
                "TensorDataset."
            )
        return _checked(loss), _samples(batch, targets), scores, targets

    def _default(self, scores: Tensor, targets: Tensor) -> Tensor:
        if not self._targets_checked:
            # Cross-entropy takes any floats as probabilities, and would train a regression on 0.
            if not isinstance(targets, Tensor) or (
                targets.is_floating_point() and not _are_probabilities(targets)
            ):
                raise PerfnbError(
                    "The default loss is cross-entropy, and these targets are not classes; "
                    "make them an int64 tensor, or pass a loss such as nn.MSELoss()."
                )
            self._targets_checked = True
        return F.cross_entropy(scores, targets)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _takes_labels(model: Any) -> bool:
    forward = inspect.getattr_static(model, "forward", None)  # a scripted module's is no function
    return inspect.isfunction(forward) and "labels" in inspect.signature(forward).parameters


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r:.40}"
        raise PerfnbError(f"The loss {found}; return one tensor value, such as the batch's mean.")
    return loss


def _samples(batch: Any, targets: Any) -> int:
    """Count the batch's samples. The targets decide if the input is packed or time-first."""
    count = sample_count(batch)
    if isinstance(targets, Tensor) and len(targets) != count:
        inputs = batch[0]
        time_first = isinstance(inputs, Tensor) and inputs.shape[1:2] == targets.shape[:1]
        if time_first or isinstance(inputs, PackedSequence):
            return len(targets)
    return count


def _are_probabilities(targets: Tensor) -> bool:
    if targets.ndim < 2 or targets.shape[1] < 2:
        return False
    return bool(torch.all(targets >= 0) and torch.all((targets.sum(1) - 1).abs() < 0.02))
