"""A trial's own copy of everything that training changes."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import pickle
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from perfnb.data.arrays import ArrayBatches
from perfnb.data.datasets import with_workers
from perfnb.data.images.loader import Images
from perfnb.data.iterables import is_one_shot
from perfnb.errors import PerfnbError
from perfnb.fusion.module_alias import original_of
from perfnb.options import OBJECTS, Options
from perfnb.training.job import device_for
from perfnb.trials.state import State


def refuse_one_shot(options: Options, *names: str) -> None:
    for name in names:
        if is_one_shot(source := getattr(options, name)) or _wraps_a_generator(source):
            raise PerfnbError(
                f"{name} is a one-shot iterator, and every trial has to start it afresh; pass a "
                "DataLoader, a Dataset or a list."
            )


def _wraps_a_generator(source: Any) -> bool:
    """Whether the source holds an unstarted generator. A started one may be renewed each epoch."""
    source = source.dataset if isinstance(source, DataLoader) else source
    return hasattr(type(source), "__iter__") and any(
        inspect.isgenerator(held) and inspect.getgeneratorstate(held) == inspect.GEN_CREATED
        for held in getattr(source, "__dict__", {}).values()
    )


def starting_state(*jobs: Options) -> State:
    devices = {device_for(job.model, job.device).type for job in jobs}
    if "cuda" in devices:
        torch.cuda.init()  # its random streams can be saved only once they exist
    names = ("data", "val", "step", "loss", "model")
    return State(*(getattr(job, name) for name in names for job in jobs), mps="mps" in devices)


@contextmanager
def copies(options: Options, original: Options | None = None) -> Iterator[Options]:
    """Yield the same options, with copies of the model and of all that refers to it.

    If `options` already hold copies, pass the user's own as `original`, to protect those.
    """
    with ExitStack() as stack:
        found = _copied(options)
        _protect(original or options, stack)
        # A scheduler looks for its mark on the optimizer's `step`, which a copy does not have.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
        yield found


def _copied(options: Options) -> Options:
    found, memo = {name: getattr(options, name) for name in OBJECTS}, dict[int, Any]()
    scheduler = options.scheduler
    try:
        if isinstance(model := options.model, nn.Module):
            found["model"] = memo[id(model)] = _copy_module(original_of(model), memo)
        for optimizer in (options.optimizer, getattr(scheduler, "optimizer", None)):
            if isinstance(optimizer, Optimizer) and id(optimizer) not in memo:
                # Its own __getstate__ drops a subclass's attributes; a patched `step` is bound.
                own = memo[id(optimizer)] = object.__new__(type(optimizer))
                attributes = {k: v for k, v in vars(optimizer).items() if k != "step"}
                vars(own).update(copy.deepcopy(attributes, memo))
        found["optimizer"] = memo.get(id(options.optimizer), options.optimizer)
        if not callable(scheduler):
            found["scheduler"] = copy.deepcopy(scheduler, memo)
        for name in ("loss", "step"):
            if isinstance(getattr(found[name], "__self__", found[name]), nn.Module):
                found[name] = copy.deepcopy(found[name], memo)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise PerfnbError(
            f"Trials train copies of the model and optimizer, and copy.deepcopy failed ({error}); "
            "remove that attribute, or define __deepcopy__."
        ) from None
    for name in ("data", "val"):
        source = found[name]
        if isinstance(source, DataLoader) and source.persistent_workers:
            found[name] = with_workers(source, source.num_workers)
        elif isinstance(source, ArrayBatches):
            found[name] = copy.copy(source)
        elif isinstance(source, Images):
            found[name] = source.copy()
    return dataclasses.replace(options, **found)


def _copy_module(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm and pruning leave
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def _protect(options: Options, stack: ExitStack) -> None:
    """Keep a `step` or `loss` function that refers to the user's own model from changing it."""
    if not isinstance(model := options.model, nn.Module):
        return

    def refuse(_: Tensor) -> None:
        raise PerfnbError(
            "step or loss uses your model itself, or another of the optimizer's parameters, and a "
            "trial trains copies; put them all in the model, and use the one that step is given."
        )

    def put_back(buffer: Tensor, value: Tensor) -> None:
        buffer.data.copy_(value)

    groups = getattr(options.optimizer, "param_groups", ())
    for parameter in {*model.parameters(), *(p for group in groups for p in group["params"])}:
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            stack.enter_context(parameter.register_hook(refuse))
    for buffer in model.buffers():
        plain = not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided
        if plain and buffer.is_contiguous():  # an expanded constant cannot be written to
            stack.callback(put_back, buffer, buffer.detach().clone())
