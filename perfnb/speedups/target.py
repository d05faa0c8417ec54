"""The objects that speed-ups act on, and the names that the user gave them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from perfnb.probes import frames
from perfnb.recording.recorder import Recorder
from perfnb.records.diagnosis import USER

_FEW_ENTRIES = 8
"""A dict this small may hold a job's objects, as in `loaders["train"]`."""

LoaderAdapter = Callable[[DataLoader[Any]], DataLoader[Any]]
"""Returns a copy of a loader with other settings."""
Watcher = Callable[[nn.Module, Any], None]
"""Is given a model and its inputs, before each call."""


@dataclass(frozen=True)
class ModelAdapter:
    """Makes the module to call in place of a model. Equal keys give interchangeable modules."""

    key: str
    adapt: Callable[[nn.Module], Any] = field(compare=False)

    @property
    def name(self) -> str:
        """Of its speed-up. A key is that name, with any value after a `=`."""
        return self.key.partition("=")[0]


@dataclass
class Target:
    """A job's models, optimizers and loaders. The training loader comes first.

    In the user's own loop these appear only as the loop runs, and may be replaced at any time. So
    a speed-up changes a setting of the process, or fills in one of the last six fields, which
    whatever runs the loop then applies to each object that it meets.
    """

    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    loaders: list[Any] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    recorder: Recorder | None = None
    variables: Mapping[str, list[str]] = field(default_factory=dict)
    """The user's names for the "model"s, "optimizer"s and the training "loader"; "" if unknown.
    Those of the other loaders are under "val_loader"."""

    own_loop: bool = False
    """Whether the loop is the user's own, and not `train`'s."""
    asked: Collection[str] = ()
    """The speed-ups that the user named, as opposed to the defaults."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a speed-up that is on was not applied to some object."""

    model_adapter: ModelAdapter | None = None
    loader_adapters: dict[str, LoaderAdapter] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    prefetch: str | int = 0
    """How many batches to load ahead, or "auto"."""
    pinned: bool = False
    watchers: list[Watcher] = field(default_factory=list)

    def note(self, topic: str, text: str) -> None:
        if self.recorder is not None:
            self.recorder.note(topic, text)

    def leave_out(self, name: str, why: str) -> None:
        if name not in self.left_out:
            self.left_out[name] = why
            self.note(name, f"Left out, since {why}.")
            if name in self.asked:
                warnings.warn(f"perfnb left {name} out, since {why}.", stacklevel=1)

    def adapted_model(self, model: nn.Module) -> nn.Module:
        return model if self.model_adapter is None else self.model_adapter.adapt(model)

    def adapted_loader(self, loader: Any) -> Any:
        if isinstance(loader, DataLoader):
            for adapt in list(self.loader_adapters.values()):
                loader = adapt(loader)
        return loader

    def adapting_loaders(self, name: str, adapt: LoaderAdapter) -> AbstractContextManager[None]:
        """Each change makes a new dict, by which a loader in mid-epoch notices it."""
        stack = ExitStack()
        stack.callback(self._drop_loader_adapter, name)
        self.loader_adapters = {**self.loader_adapters, name: adapt}
        return cast(AbstractContextManager[None], stack)

    def _drop_loader_adapter(self, name: str) -> None:
        self.loader_adapters = {k: v for k, v in self.loader_adapters.items() if k != name}

    @contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        self.watchers.append(watcher)
        try:
            yield
        finally:
            self.watchers.remove(watcher)

    def before_call(self, model: nn.Module, inputs: Any) -> None:
        for watcher in self.watchers:
            watcher(model, inputs)

    def names(self, role: str) -> list[str]:
        return list(dict.fromkeys(filter(None, self.variables.get(role, ()))))

    def for_each(self, role: str, code: str) -> str:
        """`code` once for each object of that role, with its name in place of `{role}`."""
        names = self.names(role) or [role]
        return "\n".join(code.strip().replace(f"{{{role}}}", name) for name in names)

    @contextmanager
    def setting(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        try:
            setattr(self, name, value)
            yield
        finally:
            setattr(self, name, before)


def variable_of(value: object) -> str | None:
    """The name that holds `value` in the notebook or script, or else in a calling function."""
    variables = [
        (name, held)
        for scope in _scopes()
        for name, held in list(scope.items())
        if str(name).isidentifier() and name[0] != "_" and name not in ("self", "Out")
    ]
    entries = (
        (f"{name}[{key!r}]", item)
        for name, held in variables
        if type(held) is dict and len(held) <= _FEW_ENTRIES
        for key, item in list(held.items())
        if type(key) is str and key.isidentifier()
    )
    return next((name for name, held in chain(variables, entries) if held is value), None)


def _scopes() -> Iterator[Mapping[str, Any]]:
    yield vars(sys.modules["__main__"])
    for frame in reversed(list(frames.outwards(sys._getframe()))):
        if frames.origin(frame.f_code.co_filename) == USER:
            yield frames.locals_of(frame)
