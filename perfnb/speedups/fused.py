"""Step Adam, AdamW or SGD with torch's fused kernel, in place of a loop over parameters."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from perfnb.probes.patches import never_compiled, patched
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
        """With several optimizers, it is enough that one can be fused."""
        found = [_why_not(o, group) for o in target.optimizers for group in o.param_groups]
        return found[0] if found and all(found) else None

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if all(g.get("fused") for optimizer in target.optimizers for g in optimizer.param_groups):
            return "it is fused already"
        if (share := profile.shares["optimizer"]) < NEGLIGIBLE:
            return f"the optimizer is {share:.1%} of a step"
        groups = [group for optimizer in target.optimizers for group in optimizer.param_groups]
        whys = list(map(_why_not_by_default, groups))
        return self.obstacle(target, True) or (whys[0] if all(whys) else None) or [True]

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        hooks = _StepHooks(target)
        with ExitStack() as stack:
            stack.callback(hooks.close)
            stack.enter_context(optimizers.register_optimizer_step_pre_hook(hooks.before))
            stack.enter_context(optimizers.register_optimizer_step_post_hook(hooks.after))
            for name in ("state_dict", "__getstate__"):
                stack.enter_context(patched(Optimizer, name, hooks.before_saving))
            yield

    def snippet(self, target: Target, value: Any) -> str:
        return target.for_each("optimizer", _CODE + _ON_A_DEVICE * (target.device.type != "cpu"))


class _StepHooks:
    """Marks parameter groups as fused only while they step.

    So a checkpoint holds the user's own settings, and each step's gradients are checked first.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._thread: int | None = get_ident()
        self._marked: list[tuple[dict[str, Any], Any, Any]] = []
        self._on_device: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @never_compiled
    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None or type(optimizer) not in _FUSABLE:
            return self._mark(optimizer)

        @functools.wraps(closure)
        def marking_closure() -> Any:  # the gradients exist only once the closure has run
            loss = closure()
            self._mark(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": marking_closure}

    def _mark(self, optimizer: Optimizer) -> None:
        if get_ident() != self._thread:
            return
        self.after()  # a step that raised never got its second hook
        is_asked = "fused" in self._target.asked
        for group in optimizer.param_groups:
            if group.get("fused"):
                continue
            why = _why_not(optimizer, group) or (None if is_asked else _why_not_by_default(group))
            if why:
                self._target.leave_out("fused", why)
                continue
            self._marked.append((group, group["fused"], group["foreach"]))
            group["fused"], group["foreach"] = True, None
            if group["params"] and not group["params"][0].is_cpu:
                self._count_on_device(optimizer, group)

    @never_compiled
    def after(self, *_: Any) -> None:
        while self._marked and get_ident() == self._thread:
            group, group["fused"], group["foreach"] = self._marked[-1]
            # The fused kernels leave the version counters alone, which autograd and caches rely on.
            increment_version([p for p in group["params"] if p.grad is not None])
            self._marked.pop()  # last, in case Ctrl-C lands here

    def before_saving(self, save: Any) -> Any:
        """Code may save from a step's own hook, or after a Ctrl-C that landed inside a step."""

        @never_compiled
        @functools.wraps(save)
        def with_own_settings(optimizer: Optimizer) -> Any:
            self.after()
            if optimizer in self._on_device:
                _count_on_host(optimizer)
            return save(optimizer)

        return with_own_settings

    def _count_on_device(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """A fused step counts on the device. Moving the counts back each time would sync."""
        self._on_device.add(optimizer)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if isinstance(step := state.get("step"), Tensor) and step.is_cpu:
                state["step"] = step.to(parameter.device, torch.float32)

    def close(self) -> None:
        self._thread = get_ident()  # a generator's block may end on any thread
        self.after()
        self._thread = None
        for optimizer in self._on_device:
            _count_on_host(optimizer)


def _count_on_host(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in () if group["fused"] or group.get("capturable") else group["params"]:
            state = optimizer.state.get(parameter, {})
            if isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].cpu()


def _why_not_by_default(group: dict[str, Any]) -> str | None:
    if group.get("fused") is False:
        return "the optimizer was made with fused=False"
    if "momentum" in group and not (group["momentum"] or group.get("weight_decay")):
        return "plain SGD is a single operation already"
    return None


def _why_not(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    if type(optimizer) not in _FUSABLE:
        return f"{type(optimizer).__name__} has no fused form"
    if group.get("differentiable") or group.get("capturable"):
        return "the optimizer is differentiable or capturable"
    if len(set(map(id, group["params"]))) < len(group["params"]):
        return "a parameter is listed twice"
    has_state = set()
    for parameter in group["params"]:
        if nn.parameter.is_lazy(parameter) or not (
            parameter.requires_grad or parameter.grad is not None
        ):
            continue
        if type(parameter) not in (nn.Parameter, Tensor) or not _is_supported(parameter):
            kind = f"{parameter.dtype} {type(parameter).__name__}"
            return f"a parameter is a {kind} on {parameter.device.type}"
        grad, state = parameter.grad, optimizer.state.get(parameter, {})
        if grad is not None:
            if grad.layout is not torch.strided:
                return "a gradient is sparse"
            has_state.add(state.get("momentum_buffer") is not None)
        # The fused kernels walk plain memory, and would silently pair the wrong elements.
        for other in (parameter, grad, state.get("exp_avg"), state.get("momentum_buffer")):
            if other is not None and not _is_laid_out_like(other, parameter):
                return "a parameter is not laid out in memory like its gradient or optimizer state"
    return "only some parameters have momentum so far" if len(has_state) > 1 else None


def _is_supported(parameter: Tensor) -> bool:
    if parameter.is_cpu:
        return parameter.dtype in (torch.float32, torch.float64)
    return parameter.is_cuda and parameter.is_floating_point()


def _is_laid_out_like(tensor: Tensor, parameter: Tensor) -> bool:
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    last = torch.channels_last
    return parameter.is_contiguous(memory_format=last) and tensor.is_contiguous(memory_format=last)
