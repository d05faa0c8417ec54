"""Step Adam, AdamW or SGD with torch's fused kernel, in place of a loop over parameters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from perfnb.speedups.base import NEGLIGIBLE, Effect, Profile, Speedup
from perfnb.speedups.target import Target

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_CODE = """
for group in {optimizer}.param_groups:  # or make it with fused=True
    group.update(fused=True, foreach=None)
"""
_ON_A_DEVICE = "{optimizer}.load_state_dict({optimizer}.state_dict())  # moves the step counts"


class Fused(Speedup):
    name, title, effect = "fused", "fused optimizer", Effect.ROUNDING

    def obstacle(self, target: Target, value: Any) -> str | None:
        return next(filter(None, map(_why_not, target.optimizers)), None)

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if all(g.get("fused") for optimizer in target.optimizers for g in optimizer.param_groups):
            return "it is fused already"
        if (share := profile.shares["optimizer"]) < NEGLIGIBLE:
            return f"the optimizer is {share:.1%} of a step"
        return self.obstacle(target, True) or [True]

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in target.optimizers:
                before = [(g.get("fused"), g.get("foreach")) for g in optimizer.param_groups]
                stack.callback(_switch, optimizer, before)
                _switch(optimizer, [(True, None)] * len(before))
            yield

    def snippet(self, target: Target, value: Any) -> str:
        return target.for_each("optimizer", _CODE + _ON_A_DEVICE * (target.device.type != "cpu"))


def _switch(optimizer: Optimizer, flags: list[tuple[bool | None, bool | None]]) -> None:
    for group, (fused, foreach) in zip(optimizer.param_groups, flags, strict=False):
        group.update(fused=fused, foreach=foreach)
        on_device = fused or group.get("capturable")  # where the step count lives
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(parameter.device if on_device else "cpu")


def _why_not(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in _FUSABLE:
        return f"{type(optimizer).__name__} has no fused form"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if not parameter.is_floating_point():
            return f"a parameter is {parameter.dtype}"
        if nn.parameter.is_lazy(parameter):
            continue
        # The fused kernels walk plain memory, and would silently pair the wrong elements.
        state = elementwise_state(parameter, optimizer).values()
        if len({_layout(t) for t in (parameter, torch.empty_like(parameter), *state)}) > 1:
            return "a parameter is not laid out in memory like its optimizer state"
    return None


def _layout(tensor: Tensor) -> tuple[int, ...]:
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def elementwise_state(parameter: Tensor, optimizer: Optimizer) -> dict[str, Tensor]:
    """The optimizer's state that has a value for each element of `parameter`."""
    return {
        name: value
        for name, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and value.shape == parameter.shape
    }
