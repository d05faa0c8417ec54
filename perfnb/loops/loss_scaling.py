"""Does a GradScaler's work for the user's own loop, which makes no calls for it.

Gradients are scaled only while a backward pass runs. So the user's clipping, logging and
accumulation see true gradients, and float16 can be switched off between any two steps.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim import optimizer as optimizers
from torch.utils.weak import WeakIdKeyDictionary

from perfnb.probes.patches import around_backward, never_compiled, patched
from perfnb.speedups.precision import why_no_loss_scaling
from perfnb.speedups.target import Target

_FIRST_SCALE, _GROWTH_STEPS = 2.0**16, 2000
"""GradScaler's defaults. The scale stays a power of two, so scaling and unscaling are exact."""
_HOOKED = "a parameter has a gradient hook, which would see scaled gradients"


class LossScaling:
    def __init__(self, target: Target) -> None:
        self.scale = _FIRST_SCALE
        self._target = target
        self._thread: int | None = None
        self._has_stopped = self._ran_in_float16 = False
        self._good_steps = 0
        self._checked = WeakIdKeyDictionary()  # models
        self._overflowed = WeakIdKeyDictionary()  # parameters, until their optimizer steps
        self._scaled: dict[int, Tensor] | None = None  # the leaves of the pass that is running
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._stepping: weakref.ref[Optimizer] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._thread = get_ident()
            stack.callback(setattr, self, "_thread", None)
            stack.callback(self._restore_gradients)
            stack.enter_context(around_backward(self._wrap_backward))
            stack.enter_context(patched(torch.amp.GradScaler, "scale", self._wrap_scale))
            stack.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(optimizers.register_optimizer_step_post_hook(self._after_step))
            yield

    @property
    def _is_wanted(self) -> bool:
        return self._target.autocast is torch.float16 and get_ident() == self._thread

    @never_compiled
    def admits(self, model: nn.Module) -> bool:
        """Whether this call of the model may run in float16."""
        if _is_in_backward():  # checkpointing must repeat what the forward pass did
            return self._ran_in_float16
        if model not in self._checked:
            self._checked[model] = None
            if why := _why_not_for(model):
                self._stop(why)
        self._ran_in_float16 = not self._has_stopped
        return self._ran_in_float16

    def _stop(self, why: str) -> None:
        self._has_stopped = True
        self._target.leave_out("precision", why)

    def _wrap_scale(self, inner: Any) -> Any:
        @never_compiled
        @functools.wraps(inner)
        def scale(scaler: Any, outputs: Any) -> Any:
            if self._is_wanted and scaler.is_enabled():
                self._stop("the loop has a GradScaler of its own")
            return inner(scaler, outputs)

        return scale

    def _wrap_backward(self, inner: Any) -> Any:
        @never_compiled
        @functools.wraps(inner)
        def backward(outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
            if self._scaled is not None and _is_in_backward():  # as reentrant checkpointing does
                if kwargs.get("accumulate_grad"):
                    self._enlist(leaf for leaf in _leaves(outputs) if not _is_boundary(leaf))
                return inner(outputs, seeds, *args, **kwargs)
            if self._has_stopped or not (self._ran_in_float16 and self._is_wanted):
                return inner(outputs, seeds, *args, **kwargs)
            leaves = _leaves(outputs)
            if why := _why_not_in(leaves, args[1], kwargs.get("accumulate_grad")):
                self._stop(why)
                return inner(outputs, seeds, *args, **kwargs)
            self._scaled = {}
            try:
                self._enlist(leaves)
                seeds = tuple(None if seed is None else seed * self.scale for seed in seeds)
                return inner(outputs, seeds, *args, **kwargs)
            finally:
                leaves, self._scaled = list(self._scaled.values()), None
                self._unscale(leaves)

        return backward

    @torch.no_grad()
    def _enlist(self, leaves: Iterable[Tensor]) -> None:
        """Scale the gradients that these leaves have already, since the pass adds to them."""
        assert self._scaled is not None
        new = {id(leaf): leaf for leaf in leaves if id(leaf) not in self._scaled}
        self._scaled |= new
        for leaf in new.values() if self._overflowed else ():
            if leaf.grad is None:  # the user has discarded what overflowed
                self._overflowed.pop(leaf, None)
        for gradients in _gradients(new.values()):
            torch._foreach_mul_(gradients, self.scale)

    @torch.no_grad()
    def _unscale(self, leaves: list[Tensor]) -> None:
        groups, flags = _gradients(leaves), []
        for gradients in groups:
            like: dict[str, Any] = {"dtype": torch.float32, "device": gradients[0].device}
            flags.append(torch.zeros((), **like))
            inverse = torch.full((), 1 / self.scale, **like)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, flags[-1], inverse)
        if not any(flag.item() for flag in flags):
            return
        if _has_other_ranks():
            # The infinities must stay, so that averaging takes them to every rank. Then all the
            # ranks skip the same step, and lower the scale there.
            leaves = [x for x in leaves for [g] in _gradients([x]) if not g.isfinite().all()]
        else:  # zeros also protect a loop that updates its weights without an optimizer
            for gradients in groups:
                torch._foreach_zero_(gradients)
            self._lower_scale()
        for leaf in leaves:
            self._overflowed[leaf] = None

    def _lower_scale(self) -> None:
        if self.scale <= 1:
            self._stop("the gradients are not finite in float16, even without loss scaling")
        self.scale, self._good_steps = max(1.0, self.scale / 2), 0

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not (self._is_wanted or (self._overflowed and get_ident() == self._thread)):
            return None
        if isinstance(optimizer, LBFGS):
            return self._stop("LBFGS cannot skip a step that overflows")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._skip_if_overflowed(optimizer)

        @functools.wraps(closure)
        def checked_closure() -> Any:  # the gradients exist only once the closure has run
            loss = closure()
            self._skip_if_overflowed(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": checked_closure}

    def _skip_if_overflowed(self, optimizer: Optimizer) -> None:
        """A hook cannot cancel a step, but optimizers pass over parameters with no gradient."""
        groups = optimizer.param_groups if self._overflowed else ()
        parameters = [parameter for group in groups for parameter in group["params"]]
        if not any(parameter in self._overflowed for parameter in parameters):
            self._good_steps += 1
            if self._good_steps % _GROWTH_STEPS == 0:
                self.scale *= 2
            return
        self._stepping = weakref.ref(optimizer)
        for parameter in parameters:
            self._overflowed.pop(parameter, None)
            self._hidden.append((parameter, parameter.grad))
            parameter.grad = None
        if _has_other_ranks():
            self._lower_scale()

    @never_compiled
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping is not None and self._stepping() is optimizer:  # one may wrap another
            self._restore_gradients()

    def _restore_gradients(self) -> None:
        self._stepping = None
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _has_other_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_boundary(leaf: Tensor) -> bool:
    """A nested pass's detached input, whose gradient goes on to the outer pass, still scaled."""
    return not isinstance(leaf, nn.Parameter)


def _is_hooked(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def _why_not_for(model: nn.Module) -> str | None:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    if any(kind.__module__.startswith(("torch.distributed", "deepspeed")) for kind in kinds):
        return "the model is sharded, and the ranks would not agree on which steps overflow"
    return _HOOKED if any(map(_is_hooked, model.parameters())) else why_no_loss_scaling(model)


def _why_not_in(leaves: list[Tensor], create_graph: bool, accumulates: Any) -> str | None:
    if create_graph or not accumulates:
        return "the loop uses autograd.grad or create_graph, whose results could overflow"
    for leaf in leaves:
        if type(leaf) not in (Tensor, nn.Parameter) or leaf.dtype not in _WIDE:
            return f"loss scaling cannot cover a {leaf.dtype} {type(leaf).__name__}"
    return _HOOKED if any(map(_is_hooked, leaves)) else None


_WIDE = (torch.float32, torch.float64)


def _leaves(outputs: Iterable[Any]) -> list[Tensor]:
    """Every tensor whose `.grad` a backward pass from `outputs` may add to."""
    todo = [torch.autograd.graph._get_grad_fn_or_grad_acc(output) for output in outputs]
    seen, found = set(todo), []
    while todo:
        node: Any = todo.pop()
        if type(node) is torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
            found.append(node.variable)
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                todo.append(child)
    return found


def _gradients(leaves: Iterable[Tensor]) -> list[list[Tensor]]:
    """Their gradients' values, grouped by device and dtype."""
    groups = defaultdict(list)
    for leaf in leaves:
        if (grad := leaf.grad) is not None:
            groups[grad.device, grad.dtype].append(grad._values() if grad.is_sparse else grad)
    return list(groups.values())
