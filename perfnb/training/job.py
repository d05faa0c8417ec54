"""Builds a job from `train`'s options, and refuses the mistakes that show before training."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from perfnb.data.arrays import ArrayBatches
from perfnb.data.images.loader import Images
from perfnb.data.iterables import is_one_shot, length
from perfnb.data.randomness import seed_everything
from perfnb.errors import PerfnbError
from perfnb.fusion.module_alias import original_of
from perfnb.memory.streams import checked_device
from perfnb.options import OBJECTS, Options, described
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target
from perfnb.training import models
from perfnb.training.inputs import Inputs, open_inputs
from perfnb.training.objective import Objective
from perfnb.training.optimizing import Schedule, cosine_decay, make_optimizer
from perfnb.training.rank_group import RankGroup

DIGITS_EPOCHS = 10
_NO_OBJECTS: dict[str, Any] = dict.fromkeys(OBJECTS)

Share = Callable[[Inputs], tuple[Inputs, int | None]]
"""Gives this process's part of the inputs, and the number of batches to plan an epoch by."""


def _alone(inputs: Inputs) -> tuple[Inputs, int | None]:
    return inputs, length(inputs.train)


@dataclass
class Job:
    options: Options
    model: nn.Module
    inputs: Inputs
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    device: torch.device
    epochs: int | None
    """None: as many as `options.steps` takes."""
    planned_steps: int | None
    config: dict[str, Any]
    ranks: RankGroup | None = None
    asked: Collection[str] = ()
    """The speed-ups that the user named."""

    def target(self) -> Target:
        return Target([self.model], [self.optimizer], self.inputs.loaders, self.device)

    def move_to(self, device: torch.device) -> None:
        self.device, self.config["device"] = device, str(device)
        if any(parameter.device != device for parameter in self.model.parameters()):
            self.model.to(device)
            # Loading moves the state to its parameters.
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        if isinstance(self.objective.loss, nn.Module):
            self.objective.loss.to(device)


def make_job(options: Options, share: Share = _alone) -> Job:
    asked, options = options.given(), options.only(options.speedups())
    model, data, val, loss, optimizer, scheduler, step, device = (
        getattr(options, name) for name in OBJECTS
    )
    built_in = model if isinstance(model, str) else None
    if built_in is not None:
        models.check_name(built_in)
    elif not isinstance(model, nn.Module):
        hint = "call it to make one" if callable(model) else "give an nn.Module or a built-in name"
        raise PerfnbError(f"model is a {type(model).__name__}, not an nn.Module; {hint}.")
    else:
        model = original_of(model)  # `kernels` decides, also for a model from `accelerate`
    objective = Objective(loss, step, model)
    device = device_for(model, device)
    if options.seed is not None:
        seed_everything(options.seed)

    as_classes = built_in is not None or loss is step is None
    inputs = open_inputs(options, as_classes, None if built_in else model)
    default_epochs = DIGITS_EPOCHS if isinstance(data, str) and data == "digits" else 1
    if built_in is not None:
        model = models.build(built_in, *inputs.shape_and_classes()).to(device)
        if built_in.startswith("resnet"):
            _avoid_lone_samples(built_in, inputs.train)
    about_data = _describe(inputs.train)
    inputs, batches = share(inputs)
    epochs, planned_steps = _plan(inputs, batches, options, default_epochs)

    default_schedule = built_in is not None and optimizer is None and scheduler is None
    made = make_optimizer(optimizer, scheduler, model, options.lr)
    if default_schedule and planned_steps is not None:
        schedule = cosine_decay(made, planned_steps)
    else:
        passes = epochs or (
            batches and math.ceil(options.accumulate * (planned_steps or 0) / batches)
        )
        schedule = Schedule(scheduler, made, options.scheduler_interval, passes)
    options = _without_obstacles(options, asked, Target([model], [made], inputs.loaders, device))
    options = dataclasses.replace(options, **_NO_OBJECTS)  # so that the job can be pickled

    group = made.param_groups[0]  # a scheduler has already changed "lr", and noted what it was
    base_lr = group.get("max_lr", group.get("initial_lr", group.get("lr")))
    default_loss = "the model's own" if objective.has_own_loss else "cross_entropy"
    config = {
        **{name: getattr(options, name) for name in described(Options) if name not in OBJECTS},
        "model": built_in or label(model),
        "parameters": sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p)),
        "data": label(data),
        "val": None
        if inputs.val is None
        else "held out"
        if val is None or val is True
        else label(val),
        "loss": None if step is not None else label(loss) or default_loss,
        "step": label(step),
        "optimizer": label(made),
        "lr": None if base_lr is None else float(base_lr),
        "scheduler": "cosine" if default_schedule and planned_steps else label(schedule.scheduler),
        "scheduler_interval": schedule.scheduler and ("step" if schedule.per_step else "epoch"),
        "epochs": epochs,
        **about_data,
    }
    job = Job(
        options, model, inputs, objective, made, schedule, device, epochs, planned_steps, config
    )
    job.asked = list(asked)
    job.move_to(device)
    return job


def _without_obstacles(options: Options, asked: Collection[str], target: Target) -> Options:
    """A default that does not fit the job is left out. One that the user asked for is refused."""
    chosen = options.speedups()
    for name, value in list(chosen.items()):
        if why := SPEEDUPS[name].obstacle(target, value):
            if name in asked:
                raise PerfnbError(f"{name} cannot be set, since {why}; leave it out.")
            del chosen[name]
    return options.only(chosen)


def _avoid_lone_samples(name: str, source: Any) -> None:
    """A ResNet's last batch norms see one value for each small image, and need two."""
    if isinstance(source, ArrayBatches):
        source.smallest_batch = 2
    elif isinstance(source, Images) and source.recipe.image_size <= 32:
        count, size = len(source.catalog), source.batch_size
        if (count - 1) % size == 0:
            raise PerfnbError(
                f"{count:,} images in batches of {size} leave one alone, which {name} cannot "
                "normalise at this size; use another batch_size, or an image_size above 32."
            )


def device_for(model: Any, device: Any) -> torch.device:
    if isinstance(device, str) and device == "auto":
        first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        if first is not None and not first.is_cpu:
            device = first.device
    if str(device) in ("mps", "mps:0"):
        if not torch.backends.mps.is_available():
            raise PerfnbError("device is 'mps', but torch sees no Apple GPU; use 'cpu'.")
        return torch.device("mps", 0)
    return checked_device(device)


def _plan(
    inputs: Inputs, batches: int | None, options: Options, default_epochs: int
) -> tuple[int | None, int | None]:
    """The number of epochs and of optimizer steps, each None if it cannot be known ahead."""
    epochs, steps = options.epochs, options.steps
    if is_one_shot(inputs.train):
        if epochs not in (None, 1):
            raise PerfnbError(
                f"data is a one-shot iterator, which cannot give {epochs} epochs; pass a "
                "DataLoader or a list, or use steps."
            )
        epochs = 1
    elif epochs is None and steps is None:
        epochs = default_epochs
    if batches:
        per_epoch = math.ceil(batches / options.accumulate)
        if epochs is not None:
            steps = min(steps or epochs * per_epoch, epochs * per_epoch)
    if is_one_shot(inputs.val) and epochs != 1:
        raise PerfnbError(
            "val is a one-shot iterator, and validation runs after every epoch; pass list(val)."
        )
    return epochs, steps


def label(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return str(value)
    return getattr(value, "__name__", None) or type(value).__name__


def _describe(source: Any) -> dict[str, Any]:
    if isinstance(source, Images):
        return source.describe()
    size = getattr(source, "batch_size", None)
    found: dict[str, Any] = {"batch_size": size if isinstance(size, int) else None}
    if isinstance(source, ArrayBatches):
        shape = list(source.inputs.shape[1:])
        found.update(input_shape=shape, mean=source.mean.tolist(), std=source.std.tolist())
        if len(shape) == 3 and shape[1] == shape[2]:
            found["image_size"] = shape[1]
    return found
