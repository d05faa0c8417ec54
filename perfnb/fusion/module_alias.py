"""A twin is a module with another's very `__dict__`, and a different forward.

So parameters, buffers, hooks, mode and plain attributes are not copied but shared, whichever of the
two is changed. Only attribute access and iteration hand out the children's twins: `modules()`,
`state_dict()` and the like see the model's own modules.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from perfnb.fusion.subclassing import subclass
from perfnb.fusion.tracing import is_watched


class Plan(Protocol):
    original: nn.Module
    slices: dict[tuple[Any, ...], nn.Module]
    """Each slice of a container is a new one, which would be traced anew at every call."""

    def forward(self, twin: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def twin_of(self, value: Any) -> Any: ...
    def step_aside(self, args: tuple[Any, ...], why: str) -> None: ...


def _reason_to_step_aside(original: nn.Module, kind: type) -> str | None:
    if (
        is_watched(original)
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return "it has hooks, which must see the model as written"
    if type(original) is not kind:
        return "its class has changed"
    return "it is being traced" if torch.jit.is_tracing() else None


@functools.cache
def _twin_class(kind: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        plan = self._perfnb_plan
        if torch.compiler.is_compiling():  # the compiler does its own fusing
            return kind.__call__(self, *args, **kwargs)
        if why := _reason_to_step_aside(plan.original, kind):
            plan.step_aside(args, why)
            return plan.original(*args, **kwargs)
        return kind.__call__(self, *args, **kwargs)

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return kind.forward(self._perfnb_plan.original, *args, **kwargs)
        return self._perfnb_plan.forward(self, args, kwargs)

    def handing_out_twins(name: str) -> Callable[..., Any]:
        def method(self: Any, key: Any) -> Any:
            plan = self._perfnb_plan
            found = getattr(kind, name)(plan.original, key)
            if isinstance(key, slice):
                found = plan.slices.setdefault(tuple(found._modules.values()), found)
            return found if torch.compiler.is_compiling() else plan.twin_of(found)

        return method

    def iterate(self: Any) -> Iterator[Any]:
        return map(self._perfnb_plan.twin_of, self._perfnb_plan.original)

    members = {
        "__slots__": ("_perfnb_plan",),
        "__call__": call,
        "forward": forward,
        "__getattr__": handing_out_twins("__getattr__"),
        "__eq__": lambda self, other: original_of(self) is original_of(other),
        "__hash__": lambda self: hash(original_of(self)),
        # Whatever is made from a twin is the model as written, and so loads without perfnb.
        "__reduce_ex__": lambda self, _: (copy.copy, (self._perfnb_plan.original,)),
        "_replicate_for_data_parallel": lambda self: original_of(
            self
        )._replicate_for_data_parallel(),
    }
    if issubclass(kind, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        members.update(__getitem__=handing_out_twins("__getitem__"), __iter__=iterate)
    return subclass(kind, members)


def make_twin(plan: Plan) -> nn.Module:
    kind: Any = type(plan.original)
    twin = object.__new__(_twin_class(kind))
    object.__setattr__(twin, "__dict__", plan.original.__dict__)
    object.__setattr__(twin, "_perfnb_plan", plan)
    return twin


def original_of(module: nn.Module) -> nn.Module:
    is_twin = "_perfnb_plan" in getattr(type(module), "__slots__", ())
    return module._perfnb_plan.original if is_twin else module  # type: ignore[union-attr,return-value]
