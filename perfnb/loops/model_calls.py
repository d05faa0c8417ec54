"""Runs the outermost module calls of the user's loop on a replacement, or in lower precision."""

from __future__ import annotations

import functools
import os
import sys
import textwrap
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import _symbolic_trace

from perfnb.data.trees import map_tensors
from perfnb.loops.discovery import PARALLEL
from perfnb.loops.loss_scaling import LossScaling
from perfnb.probes.patches import never_compiled, not_compiled
from perfnb.speedups.target import ModelAdapter, Target

_MANY_MODELS, _CALLS_TO_REPAY = 32, 16
"""A loop may copy or slice its model in every step. After so many, a new one must last a while."""
_REPLAYERS = {
    os.path.join(os.path.dirname(torch.__file__), *path): name
    for name, path in {
        "gradient checkpointing": ("utils", "checkpoint.py"),
        "torch.compile": ("_dynamo", "eval_frame.py"),
    }.items()
}


class Model:
    """What is known about one outermost module."""

    def __init__(self, module: nn.Module, forget: Any) -> None:
        self.ref = weakref.ref(module, forget)
        self.has_parameters = next(module.parameters(), None) is not None
        self.replacements: dict[ModelAdapter, nn.Module | None] = {}
        self.calls_to_wait = self.later_models = 0
        self.needs_float32 = False


class ModelCalls:
    """Applies `target`'s model adapter and autocast to each model that it is shown."""

    def __init__(self, target: Target, scaling: LossScaling) -> None:
        self._target, self._scaling = target, scaling
        self._models: dict[int, Model] = {}
        self._count = 0

    def clear(self) -> None:
        self._models.clear()

    def model_for(self, module: nn.Module) -> Model | None:
        """None for a module that is no model, though its children may be."""
        if (model := self._models.get(id(module))) is None:
            # A module that is first seen in the backward pass is a part that is being recomputed.
            is_recomputed = torch._C._current_graph_task_id() != -1
            if is_recomputed or isinstance(module, PARALLEL) or _is_being_transformed():
                return None
            model = Model(module, functools.partial(self._models.pop, id(module)))
            if model.has_parameters:
                self._make_room_for(model)
            self._models[id(module)] = model
        return model if model.has_parameters else None

    def _make_room_for(self, new: Model) -> None:
        """Drop older replacements, as some keep their model alive. One in use is made again.

        That happens ever more rarely: at the first, second, fourth, eighth... later model.
        """
        self._count += 1
        new.calls_to_wait = _CALLS_TO_REPAY * (self._count > _MANY_MODELS)
        for model in list(self._models.values()):
            model.later_models += 1
            if model.later_models.bit_count() == 1:
                model.replacements.clear()

    @not_compiled
    def run(self, model: Model, module: nn.Module, as_written: Any, args: Any, kwargs: Any) -> Any:
        """`as_written` is the rest of the module's own call."""
        replacement, dtype = self._choose(model, module, (args, kwargs))
        call = as_written if replacement is None else replacement
        if dtype is None:
            return call(*args, **kwargs)
        return self._in_lower_precision(model, module, functools.partial(call, *args, **kwargs))

    @never_compiled
    def _choose(self, model: Model, module: nn.Module, inputs: Any) -> tuple[nn.Module | None, Any]:
        self._target.before_call(module, inputs)
        adapter = self._target.model_adapter
        dtype = None if model.needs_float32 else self._target.autocast
        found = None if adapter is None else model.replacements.get(adapter, module)
        if (found is None and dtype is None) or _is_being_transformed():
            return None, None
        # Such a call is repeated later, perhaps on another thread, and must then run the same way.
        if replayer := _replayer():
            names = [adapter.name] if adapter and found is not None else []
            for name in names + ["precision"] * (dtype is not None):
                self._target.leave_out(name, f"a module is called from inside {replayer}")
            return None, None
        if adapter is not None and found is module:
            if model.calls_to_wait:
                model.calls_to_wait -= 1
                return None, dtype
            found = model.replacements[adapter] = self._adapt(adapter, module)
        return found, dtype

    def _adapt(self, adapter: ModelAdapter, module: nn.Module) -> nn.Module | None:
        kind = type(module)
        if hasattr(module, "_orig_mod"):
            why = "the model is compiled already"
        elif kind.__call__ is not nn.Module.__call__:  # calling a replacement would repeat it
            why = f"{kind.__name__} has a __call__ of its own"
        else:
            try:
                made = adapter.adapt(module)
                return None if made is module else made
            except Exception as error:  # noqa: BLE001 - reading the user's classes can fail in any way
                why = f"preparing {kind.__name__} raised {type(error).__name__}"
        self._target.leave_out(adapter.name, why)
        return None

    @not_compiled
    def _in_lower_precision(self, model: Model, module: nn.Module, call: Callable[[], Any]) -> Any:
        """The outputs go back to float32, since the user's loss is computed outside."""
        weight, dtype = next(module.parameters(), torch.empty(0)), self._target.autocast
        device = weight.device.type
        if weight.dtype != torch.float32 or not torch.amp.is_autocast_available(device):
            self._target.leave_out("precision", f"the model is in {weight.dtype} on {device}")
            return call()
        if torch.is_autocast_enabled(device):
            self._target.leave_out("precision", "the loop has an autocast of its own")
            return call()
        if dtype is torch.float16 and not self._scaling.admits(module):
            return call()

        def widened(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype == dtype else tensor

        try:
            with torch.autocast(device, dtype):
                return map_tensors(call(), widened)
        except (RuntimeError, TypeError) as error:
            cause = textwrap.shorten(str(error), 100, placeholder=" ...")
            why = f"{type(module).__name__} raised {type(error).__name__} in {dtype} ({cause})"
        output = call()  # an error that is the user's own is raised again here
        model.needs_float32 = True
        self._target.leave_out("precision", why)
        return output


def _is_being_transformed() -> bool:
    """Tracers, exporters and torch.func must see the model as it is written."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or _symbolic_trace._is_fx_tracing_flag
        or torch._C._are_functorch_transforms_active()
    )


def _replayer() -> str | None:
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename in _REPLAYERS:
            return _REPLAYERS[frame.f_code.co_filename]
        frame = frame.f_back
    return None
