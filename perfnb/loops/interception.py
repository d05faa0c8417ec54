"""Applies speed-ups inside the user's own loop, to whichever models and loaders it uses."""

from __future__ import annotations

import functools
import textwrap
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import _symbolic_trace
from torch.utils.data import DataLoader

from perfnb.data.iterables import start
from perfnb.data.trees import map_tensors
from perfnb.errors import PerfnbError
from perfnb.loops.discovery import PARALLEL
from perfnb.loops.loader_switching import Settings, SwitchingEpoch
from perfnb.loops.loss_scaling import LossScaling
from perfnb.loops.survey import Survey
from perfnb.probes.patches import around_modules, never_compiled, not_compiled, patched
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import ModelAdapter, Target

_installed: list[Interceptor] = []


def refuse_nesting(what: str) -> None:
    if _installed:
        raise PerfnbError(f"{what} cannot run inside a block that perfnb speeds up; move it out.")


class _Model:
    """What is known about one outermost module."""

    def __init__(self, module: nn.Module, forget: Any) -> None:
        self.ref = weakref.ref(module, forget)
        self.has_parameters = next(module.parameters(), None) is not None
        self.replacements: dict[ModelAdapter, nn.Module | None] = {}
        self.releases = 0
        self.fails_in: set[torch.dtype | None] = set()

    @property
    def holds_its_module(self) -> bool:
        return any(found is not None for found in self.replacements.values())


class Interceptor:
    """Routes model calls and loader passes through `target`'s adapters, on one thread.

    The user's objects are never changed, so they pickle, copy and checkpoint as they are.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.may_switch_loaders = False
        """Set this if loader settings may change later, in mid-epoch."""
        self.loading_calls_a_model = False
        self.survey, self.scaling = Survey(), LossScaling(target)
        self.start_seconds: dict[Settings, float] = {}
        self.chosen: dict[str, Any] = {}
        self._undo: dict[str, ExitStack] = {}
        self._thread: int | None = None
        self._in_model = False
        self._models: dict[int, _Model] = {}
        self._epochs: weakref.WeakKeyDictionary[Any, weakref.finalize[Any, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self._persistent: weakref.WeakKeyDictionary[Any, dict[Settings, Any]] = (
            weakref.WeakKeyDictionary()
        )

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                with interrupts_deferred():
                    _installed.append(self)
                    self._thread = get_ident()
                    stack.callback(self._retire)
                    stack.enter_context(around_modules(self._wrap_call))
                    stack.enter_context(patched(DataLoader, "__iter__", self._wrap_iter))
                    stack.enter_context(self.scaling.installed())
                    stack.callback(self.switch, {})
                yield
            finally:
                with interrupts_deferred():
                    stack.close()

    def _retire(self) -> None:
        _installed.remove(self)
        self._thread = None
        for stop in list(self._epochs.values()):
            stop()
        self._persistent.clear()
        self._models.clear()

    def switch(self, chosen: Mapping[str, Any]) -> None:
        """Leave exactly these speed-ups on. Call it between steps."""
        with interrupts_deferred():
            for name in reversed(list(self.chosen)):
                if name not in chosen or chosen[name] != self.chosen[name]:
                    del self.chosen[name]
                    self._undo.pop(name).close()
            for name, speedup in SPEEDUPS.items():
                if name in chosen and name not in self.chosen:
                    stack = self._undo[name] = ExitStack()
                    self.chosen[name] = chosen[name]
                    stack.enter_context(speedup.apply(self.target, chosen[name]))

    def _wrap_call(self, inner: Any) -> Any:
        @not_compiled
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._in_model or not self._begin(module, args, kwargs):
                if inner is None:
                    return module._call_impl(*args, **kwargs)
                return inner(module, *args, **kwargs)
            try:
                replacement = self._replacement(module)
                if self.target.autocast is None:
                    return replacement(*args, **kwargs)
                return self._in_lower_precision(replacement, self._models[id(module)], args, kwargs)
            finally:
                self._in_model = False

        return call

    @never_compiled
    def _begin(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether this is a model's call that a speed-up applies to."""
        target = self.target
        if self.may_switch_loaders and not self.loading_calls_a_model and SwitchingEpoch.loading:
            self.loading_calls_a_model = any(p.requires_grad for p in module.parameters())
        if self.survey.is_open:
            self.survey.note(module, args)
        is_wanted = target.model_adapter or target.autocast or target.watchers
        if not is_wanted or get_ident() != self._thread:
            return False
        if isinstance(module, PARALLEL) or _is_being_transformed():  # adapt the model inside
            return False
        if (model := self._models.get(id(module))) is None:
            # Checkpointing calls a part of the model again in the backward pass, and that must
            # run as it did the first time.
            if torch._C._current_graph_task_id() != -1:
                return False
            forget = functools.partial(self._models.pop, id(module))
            model = self._models[id(module)] = _Model(module, forget)
        if model.has_parameters:
            target.before_call(module, (args, kwargs))
        self._in_model = model.has_parameters
        return self._in_model

    @never_compiled
    def _replacement(self, module: nn.Module) -> nn.Module:
        if (adapter := self.target.model_adapter) is None:
            return module
        model = self._models[id(module)]
        if adapter not in model.replacements:
            self._release_others(model)
            made = adapter.adapt(module)
            model.replacements[adapter] = None if made is module else made
        found = model.replacements[adapter]
        return module if found is None else found

    def _release_others(self, current: _Model) -> None:
        """A replacement keeps its model alive, which a loop over many models cannot afford.

        A model that is still in use gets a new one, and after the second time it keeps that.
        """
        for model in list(self._models.values()):
            if model.holds_its_module and model is not current and model.releases < 2:
                model.releases += 1
                model.replacements.clear()

    @not_compiled
    def _in_lower_precision(self, model: nn.Module, known: _Model, args: Any, kwargs: Any) -> Any:
        """The outputs go back to float32, since the user's loss is computed outside."""
        device, dtype = next(model.parameters()).device.type, self.target.autocast
        if torch.is_autocast_enabled(device):
            self.target.leave_out("precision", "the loop has an autocast of its own")
            return model(*args, **kwargs)
        if dtype in known.fails_in or (dtype is torch.float16 and not self.scaling.admits(model)):
            return model(*args, **kwargs)

        def widened(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype == dtype else tensor

        try:
            with torch.autocast(device, dtype):
                return map_tensors(model(*args, **kwargs), widened)
        except RuntimeError as error:  # as from masked_fill(mask, -1e9), which float16 cannot hold
            why = textwrap.shorten(str(error), 100, placeholder=" ...")
        output = model(*args, **kwargs)  # an error here is the model's own
        known.fails_in.add(dtype)
        self.target.leave_out("precision", f"the model fails in {dtype} ({why})")
        return output

    def _wrap_iter(self, inner: Any) -> Any:
        target = self.target

        @never_compiled
        @functools.wraps(inner)
        def iterate(loader: DataLoader[Any]) -> Any:
            is_adapted = self.may_switch_loaders or target.loader_adapters or target.prefetch
            if not is_adapted or get_ident() != self._thread:
                return inner(loader)
            began, source = time.perf_counter(), target.adapted_loader(loader)
            settings = Settings.of(source)
            if settings == Settings.of(loader):
                source = loader
            elif settings.persistent:
                source = self._persistent.setdefault(loader, {}).setdefault(settings, source)
            if source._iterator is not None and source._iterator in self._epochs:
                self._epochs[source._iterator]()  # its thread must not read the new pass
            iterator = start(source, inner)
            if hasattr(iterator, "_sampler_iter"):
                epoch = SwitchingEpoch(iterator, loader, target, self.start_seconds, began)
                self._epochs[iterator] = epoch.stop
            return iterator

        return iterate


def _is_being_transformed() -> bool:
    """Tracers, exporters and torch.func must see the model as it is written."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or _symbolic_trace._is_fx_tracing_flag
        or torch._C._are_functorch_transforms_active()
    )
