"""The wrappers around loaders, models, backward and optimizers. They only write to the journal.

Whatever happens inside an observed call, or on another thread, is passed straight on.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from perfnb.data.images.loader import Epoch, Images
from perfnb.data.stage import Stage
from perfnb.loops import batch_size, losses
from perfnb.loops.journal import IDLE, Journal
from perfnb.loops.reader import BEGUN, ENDED, Reader
from perfnb.loops.witness import Witness
from perfnb.probes import frames
from perfnb.probes.patches import (
    around_backward,
    around_modules,
    never_compiled,
    not_compiled,
    patched,
)

_MAX_KNOWN = 1000
_installed: weakref.WeakSet[Hooks] = weakref.WeakSet()


class Hooks:
    def __init__(self, journal: Journal, reader: Reader, witness: Witness) -> None:
        self._journal, self._reader, self._witness = journal, reader, witness
        self._thread: int | None = None
        self._known: dict[int, tuple[weakref.ref[nn.Module], bool]] = {}
        self._stepping: FrameType | None = None
        self._has_batch = False
        """Whether a loader has given one since the last step."""
        self._has_loss = self._has_accumulated = False
        self._unscaled: tuple[int, Any] = (0, None)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._retire)
            self._thread = get_ident()
            _installed.add(self)
            for patch in (
                patched(DataLoader, "__iter__", self._wrap_iter),
                patched(_BaseDataLoaderIter, "__next__", self._wrap_next),
                patched(Images, "__iter__", self._wrap_iter),
                patched(Epoch, "__next__", self._wrap_next),
                patched(Stage, "__next__", self._wrap_next),
                around_modules(self._wrap_call),
                around_backward(self._wrap_backward),
                patched(optimizers.Optimizer, "zero_grad", self._wrap_zero_grad),
                patched(torch.amp.GradScaler, "scale", self._wrap_scale),
            ):
                stack.enter_context(patch)
            stack.callback(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
            stack.callback(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
            yield

    def _retire(self) -> None:
        self._thread = self._stepping = None
        self._unscaled = 0, None

    def is_listening(self) -> bool:
        return self._journal.phase is IDLE and get_ident() == self._thread

    def _wrap_iter(self, inner: Any) -> Any:
        journal, fetch = self._journal, self._reader.fetch

        @never_compiled
        @functools.wraps(inner)
        def iterate(loader: Any) -> Any:
            if journal.phase is not IDLE or get_ident() != self._thread:
                return inner(loader)
            iterator, began, journal.phase = None, journal.stamp(), "data"
            try:
                iterator = inner(loader)
                if self._witness.is_curious and isinstance(loader, Images):
                    self._witness.reads_images(loader)
                return iterator
            finally:
                journal.phase = IDLE
                journal.add((fetch, began, journal.stamp(), id(iterator), BEGUN))

        return iterate

    def _wrap_next(self, inner: Any) -> Any:
        journal, fetch, witness = self._journal, self._reader.fetch, self._witness

        @never_compiled
        @functools.wraps(inner)
        def next_batch(iterator: Any) -> Any:
            if journal.phase is not IDLE or get_ident() != self._thread:
                return inner(iterator)
            size, began, journal.phase = ENDED, journal.stamp(), "data"
            try:
                batch = inner(iterator)
                size = batch_size.of_batch(batch, iterator)
            finally:
                journal.phase = IDLE
                journal.add((fetch, began, journal.stamp(), id(iterator), size))
                had_batch, self._has_batch = self._has_batch, size != ENDED
            if had_batch or witness.is_curious:  # or the step has just seen to the listeners
                witness.fetched(iterator)
            return batch

        return next_batch

    def _wrap_call(self, _: None) -> Any:
        journal = self._journal

        @not_compiled
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if journal.phase is not IDLE or (began := self._enter(module, args)) is None:
                return module._call_impl(*args, **kwargs)
            try:
                return module._call_impl(*args, **kwargs)
            finally:
                self._leave(module, began, args or kwargs)

        return call

    @never_compiled
    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        """A stamp, if this is a model. A loss, a metric or a transform has no parameters."""
        if get_ident() != self._thread:
            return None
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._known) > _MAX_KNOWN:
                self._known.clear()
            is_model = next(module.parameters(), None) is not None
            known = self._known[id(module)] = weakref.ref(module), is_model
        if not known[1]:
            return None
        learns = module.training and torch.is_grad_enabled()
        if self._witness.is_curious:
            self._witness.meet(module, args, learns)
        began = self._journal.stamp()
        self._journal.phase = "forward" if learns else "evaluation"
        return began

    @never_compiled
    def _leave(self, module: nn.Module, began: Any, inputs: Any) -> None:
        journal = self._journal
        learned, journal.phase = journal.phase == "forward", IDLE
        size = batch_size.of_values(inputs)
        if learned or torch.is_grad_enabled():
            self._witness.workload.add_input(module, inputs)
        if learned:
            journal.add((self._reader.forward, began, journal.stamp(), id(module), size))
        else:
            about = size, not module.training, torch.is_grad_enabled()
            journal.add((self._reader.evaluation, began, journal.stamp(), id(module), about))
            self._witness.evaluated(id(module), with_gradients=about[2])

    def _wrap_backward(self, inner: Any) -> Any:
        journal, event, witness = self._journal, self._reader.backward, self._witness

        @never_compiled
        @functools.wraps(inner)
        def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if journal.phase is not IDLE or get_ident() != self._thread:
                return inner(outputs, *args, **kwargs)
            accumulates = bool(kwargs.get("accumulate_grad"))
            loss = self._loss_of(outputs) if accumulates else None
            if witness.is_curious:
                witness.meet(None, outputs, learns=True)
            began, journal.phase = journal.stamp(), "backward"
            try:
                result = inner(outputs, *args, **kwargs)
            finally:
                journal.phase = IDLE
                journal.add((event, began, journal.stamp(), loss, accumulates))
            if accumulates and not witness.has_stepped:
                witness.came_round()
            return result

        return backward

    def _loss_of(self, outputs: Any) -> tuple[Any, losses.Divisor] | None:
        loss = outputs[0] if len(outputs) == 1 else None
        if id(loss) == self._unscaled[0]:
            (_, loss), self._unscaled = self._unscaled, (0, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return None
        self._has_accumulated |= self._has_loss
        may_be_divided, self._has_loss = self._has_accumulated or self._witness.is_curious, True
        if (value := self._witness.later(loss)) is None:
            return None
        return value, losses.divisor_of(loss.grad_fn) if may_be_divided else None

    def _wrap_scale(self, inner: Any) -> Any:
        @never_compiled
        @functools.wraps(inner)
        def scale(scaler: Any, outputs: Any) -> Any:
            scaled = inner(scaler, outputs)
            if get_ident() == self._thread:
                self._unscaled = id(scaled), outputs
                self._witness.learning.scaled |= scaled is not outputs
            return scaled

        return scale

    def _wrap_zero_grad(self, inner: Any) -> Any:
        journal, event = self._journal, self._reader.zero_grad

        @never_compiled
        @functools.wraps(inner)
        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if journal.phase is not IDLE or get_ident() != self._thread:
                return inner(*args, **kwargs)
            began, journal.phase = journal.stamp(), "optimizer"
            try:
                return inner(*args, **kwargs)
            finally:
                journal.phase = IDLE
                journal.add((event, began, journal.stamp(), None, None))

        return zero_grad

    @never_compiled
    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self._journal.phase is not IDLE or get_ident() != self._thread:
            return
        caller = sys._getframe(1)
        # One optimizer may wrap another. A step that raised never got its second hook.
        if self._stepping is None or self._stepping not in frames.outwards(caller):
            self._stepping = caller
            self._witness.learning.add_rates(optimizer)
            lr = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
            now, lr = self._journal.stamp(), lr if type(lr) is float else self._witness.later(lr)
            self._journal.add((self._reader.begin_optimizer, now, now, id(optimizer), lr))

    @never_compiled
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._stepping is sys._getframe(1):
            if self._witness.epoch is not None:
                self._witness.note_epoch()
            self._stepping, now = None, self._journal.stamp()
            had_batch, self._has_batch, self._has_loss = self._has_batch, False, False
            self._journal.add((self._reader.end_optimizer, now, now, None, None))
            self._witness.stepped(optimizer, had_batch)


def _retire_in_child() -> None:
    """A forked DataLoader worker has this thread's id, and must not write the run."""
    for hooks in _installed:
        hooks._retire()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_in_child)
