"""Builds the optimizer and its learning-rate schedule from `train`'s arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from perfnb.errors import PerfnbError, nearest

DEFAULT_LR = 1e-3
OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}
_SPANS: dict[type, Callable[[Any], float]] = {
    lr_scheduler.StepLR: lambda s: s.step_size,
    lr_scheduler.MultiStepLR: lambda s: max(s.milestones, default=0),
    lr_scheduler.CosineAnnealingLR: lambda s: s.T_max,
    lr_scheduler.CosineAnnealingWarmRestarts: lambda s: s.T_0,
    lr_scheduler.PolynomialLR: lambda s: s.total_iters,
    # By step, a gamma of 0.98 would take the rate to nothing within a few hundred batches.
    lr_scheduler.ExponentialLR: lambda s: 0 if s.gamma <= 0.98 else math.inf,
}
"""How many calls each decay lasts. One that fits in the run's epochs is stepped per epoch."""


def make_optimizer(given: Any, scheduler: Any, model: nn.Module, lr: float | None) -> Optimizer:
    """`given` is an optimizer, a name, something that makes one from parameters, or None."""
    if given is None:
        given = getattr(scheduler, "optimizer", "adam")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise PerfnbError("The model has no parameters to train; unfreeze some.")
    if isinstance(given, str):
        if given.lower() not in OPTIMIZERS:
            raise PerfnbError(
                f"There is no optimizer {given!r}; use {', '.join(OPTIMIZERS)} or your own."
                + nearest(given.lower(), OPTIMIZERS)
            )
        optimizer = OPTIMIZERS[given.lower()](model.parameters(), DEFAULT_LR if lr is None else lr)
    elif callable(given):
        optimizer = given(model.parameters(), **({} if lr is None else {"lr": lr}))
    elif lr is not None:
        raise PerfnbError("The optimizer has its own learning rate; leave lr out, or set it there.")
    else:
        optimizer = given
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise PerfnbError(
            f"optimizer is a {type(optimizer).__name__}; give one torch optimizer that steps "
            "without a closure."
        )
    own = set(model.parameters())
    if not any(p in own for group in optimizer.param_groups for p in group["params"]):
        raise PerfnbError(
            "The optimizer holds none of this model's parameters; make it again from "
            "model.parameters()."
        )
    return optimizer


class Schedule:
    """Steps a scheduler after each step or each epoch. `epochs` is the run's length, if known."""

    def __init__(
        self, scheduler: Any, optimizer: Optimizer, interval: str, epochs: int | None = None
    ) -> None:
        if callable(scheduler):
            scheduler = scheduler(optimizer)
        if scheduler is not None and not hasattr(scheduler, "step"):
            raise PerfnbError(
                f"scheduler is a {type(scheduler).__name__}; give a torch scheduler, or a function "
                "that makes one from the optimizer."
            )
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise PerfnbError("The scheduler drives another optimizer; make it from this one.")
        self.scheduler = scheduler
        found = _interval(scheduler, epochs or 0) if interval == "auto" else interval
        if found is None:
            raise PerfnbError(
                f"This {type(scheduler).__name__} could count steps or epochs; say which with "
                "scheduler_interval='step' or 'epoch' (--scheduler-interval)."
            )
        self.per_step = found == "step"
        self._on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if self._on_plateau and (self.per_step or scheduler.mode != "min"):
            raise PerfnbError(
                "ReduceLROnPlateau is given each epoch's loss; use mode='min', stepped by epoch."
            )

    def after_step(self) -> None:
        if self.scheduler is not None and self.per_step:
            self.scheduler.step()

    def after_epoch(self, loss: float) -> None:
        if self._on_plateau:
            self.scheduler.step(loss)
        elif self.scheduler is not None and not self.per_step:
            self.scheduler.step()


def _interval(scheduler: Any, epochs: int) -> str | None:
    """What the scheduler counts, or None if it could be either steps or epochs."""
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return "epoch"
    if isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
        return "step"
    if parts := {_interval(part, epochs) for part in getattr(scheduler, "_schedulers", ())}:
        return "step" if "step" in parts else None if None in parts else "epoch"
    span = _SPANS.get(type(scheduler))
    return "epoch" if span is not None and span(scheduler) <= epochs else None


def cosine_decay(optimizer: Optimizer, steps: int) -> Schedule:
    """The built-in models' default: from the learning rate down to zero over the run."""
    decay = lr_scheduler.LambdaLR(
        optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
    )
    return Schedule(decay, optimizer, "step")
