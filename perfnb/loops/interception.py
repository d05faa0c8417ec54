"""Applies speed-ups inside the user's own loop, to whichever models and loaders it uses."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from perfnb.data.iterables import start
from perfnb.errors import PerfnbError
from perfnb.loops.loader_switching import Settings, SwitchingEpoch
from perfnb.loops.loss_scaling import LossScaling
from perfnb.loops.model_calls import Model, ModelCalls
from perfnb.loops.survey import Survey
from perfnb.probes.patches import around_modules, never_compiled, not_compiled, patched
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target

_installed: list[Interceptor] = []


def refuse_nesting(what: str) -> None:
    if _installed:
        raise PerfnbError(f"{what} cannot run inside a block that perfnb speeds up; move it out.")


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
        self._calls = ModelCalls(target, self.scaling)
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
        self._calls.clear()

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
            if self._in_model or (model := self._model_for(module, args)) is None:
                if inner is None:
                    return module._call_impl(*args, **kwargs)
                return inner(module, *args, **kwargs)
            as_written = module._call_impl if inner is None else functools.partial(inner, module)
            try:
                self._in_model = True
                return self._calls.run(model, module, as_written, args, kwargs)
            finally:
                self._in_model = False

        return call

    @never_compiled
    def _model_for(self, module: nn.Module, args: Any) -> Model | None:
        """None unless this is a model's call that a speed-up may apply to."""
        target = self.target
        if self.may_switch_loaders and not self.loading_calls_a_model and SwitchingEpoch.loading:
            self.loading_calls_a_model = any(p.requires_grad for p in module.parameters())
        if self.survey.is_open:
            self.survey.note(module, args)
        if target.model_adapter is None and target.autocast is None and not target.watchers:
            return None
        return self._calls.model_for(module) if get_ident() == self._thread else None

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


def _retire_in_child() -> None:
    """A forked DataLoader worker has this thread's id, but cannot start workers of its own."""
    for interceptor in _installed:
        interceptor._thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_in_child)
