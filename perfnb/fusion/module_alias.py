"""A module alias shares the original module's `__dict__`, but has its own `forward`.

So both see the same parameters, buffers, hooks, mode and attributes. Attribute access and iteration
return aliases of the children, while `modules()` and `state_dict()` see the originals.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from perfnb.fusion import choosing, op_swaps
from perfnb.fusion.tracing import has_hooks, subclass
from perfnb.kernels import usage

if TYPE_CHECKING:
    from perfnb.fusion.planning import Plan

_SHAPES_KEPT = 256
_HOOKED = "it has hooks, which must see the model as written"
_TRACED = "it is being traced"
_PASSING = (_HOOKED, _TRACED, choosing.COMPILING.why, op_swaps.WATCHED, op_swaps.REPLAYED)
"""Reasons for leaving an op to torch that may be gone by the next call."""


def _fallback_reason(original: nn.Module, kind: type) -> str | None:
    if (
        has_hooks(original)
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return _HOOKED
    if type(original) is not kind:
        return "its class has changed"
    return _TRACED if torch.jit.is_tracing() else None


def _call_key(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What decides whether the rules use a kernel or a layout, or None if that is unclear."""
    key: list[Any] = [module.training, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()]
    for x in (*args, *kwargs.values()):
        if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested:
            key.append((x.shape, x.dtype, x.device, x.is_contiguous()))
        elif x is None or type(x) is bool:
            key.append(x)
        elif type(x) not in (int, float):
            return None
    return (*key, *kwargs)


@functools.cache
def _alias_class(kind: Any) -> Any:
    def run(self: Any, args: Any, kwargs: Any) -> Any:
        plan = self._perfnb_plan
        with plan.swapping():
            if why := _fallback_reason(plan.original, kind):
                if plan.is_traced:
                    plan.report_fallback(args, why)
                return plan.original(*args, **kwargs)
            return kind.__call__(self, *args, **kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        plan = self._perfnb_plan
        if torch.compiler.is_compiling():
            return kind.__call__(self, *args, **kwargs)
        if choosing.saves_through_hooks():  # checkpointing must save the same tensors both times
            return run(self, args, kwargs)
        # Where every op was left to torch, a rewritten forward only costs a small model 5 to 10%.
        is_inner = op_swaps.is_active()
        with op_swaps.paused():
            key = (key := _call_key(self, args, kwargs)) and (is_inner, *key)
        if (uses := plan.all_in_torch.get(key)) is not None:
            usage.repeat(uses)
            return plan.original(*args, **kwargs)
        if key is None or key in plan.all_in_torch or len(plan.all_in_torch) >= _SHAPES_KEPT:
            return run(self, args, kwargs)
        with usage.observed_by(tally := usage.Tally()):
            output = run(self, args, kwargs)
        uses = [use for use in tally.uses if not (is_inner and use[0] in op_swaps.NAMES)]
        if not any(why in _PASSING for *_, why in uses):
            is_all_torch = all(ran not in ("numba", "channels-last") for *_, ran, _ in uses)
            # Inside another module, the ops will report themselves as they are swapped.
            uses = [use for use in uses if not (is_inner and use[4] == "torch")]
            plan.all_in_torch[key] = uses if is_all_torch else None
        return output

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        plan = self._perfnb_plan
        if torch.compiler.is_compiling():  # the compiler does its own fusing
            return kind.forward(plan.original, *args, **kwargs)
        with plan.swapping():
            return plan.forward(self, args, kwargs)

    def returning_aliases(name: str) -> Callable[..., Any]:
        def method(self: Any, key: Any) -> Any:
            plan = self._perfnb_plan
            found = getattr(kind, name)(plan.original, key)
            if isinstance(key, slice):
                found = plan.slices.setdefault(tuple(found._modules.values()), found)
            return found if torch.compiler.is_compiling() else plan.alias_of(found)

        return method

    def iterate(self: Any) -> Iterator[Any]:
        return map(self._perfnb_plan.alias_of, self._perfnb_plan.original)

    members = {
        "__slots__": ("_perfnb_plan",),
        "__call__": call,
        "forward": forward,
        "__getattr__": returning_aliases("__getattr__"),
        "__eq__": lambda self, other: original_of(self) is original_of(other),
        "__hash__": lambda self: hash(original_of(self)),
        # A copy or pickle of an alias is the original module, which loads without perfnb.
        "__reduce_ex__": lambda self, _: (copy.copy, (self._perfnb_plan.original,)),
        "_replicate_for_data_parallel": lambda s: original_of(s)._replicate_for_data_parallel(),
    }
    if issubclass(kind, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        members.update(__getitem__=returning_aliases("__getitem__"), __iter__=iterate)
    return subclass(kind, members)


def make_alias(plan: Plan) -> nn.Module:
    kind: Any = type(plan.original)
    alias = object.__new__(_alias_class(kind))
    object.__setattr__(alias, "__dict__", plan.original.__dict__)
    object.__setattr__(alias, "_perfnb_plan", plan)
    return alias


def twin_of(module: nn.Module) -> nn.Module:
    """Another object of the same class, with the same `__dict__`."""
    twin = object.__new__(type(module))
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def original_of(module: nn.Module) -> nn.Module:
    is_alias = "_perfnb_plan" in getattr(type(module), "__slots__", ())
    return module._perfnb_plan.original if is_alias else module  # type: ignore[union-attr,return-value]
