"""The objects that speed-ups act on, and the names that the user gave them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from perfnb.probes import frames
from perfnb.recording.recorder import Recorder
from perfnb.records.diagnosis import USER


@dataclass
class Target:
    """A job's models, optimizers and loaders. The training loader comes first.

    Most speed-ups change these objects in place. The rest fill in the last three fields, which the
    loop that runs the job must honour.
    """

    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    loaders: list[Any] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    recorder: Recorder | None = None
    variables: Mapping[str, list[str]] = field(default_factory=dict)
    """The user's names for the "model"s, "optimizer"s and the training "loader"; "" if unknown."""

    replacements: dict[int, nn.Module] = field(default_factory=dict)
    """The module to call in place of a model, by the model's `id`."""
    autocast: torch.dtype | None = None
    prefetch: str | int = 0
    """How many batches to load ahead, or "auto"."""

    def note(self, topic: str, text: str) -> None:
        if self.recorder is not None:
            self.recorder.note(topic, text)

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
    for scope in _scopes():
        for name, held in list(scope.items()):
            if held is value and name.isidentifier() and name[0] != "_" and name != "self":
                return name
    return None


def _scopes() -> Iterator[Mapping[str, Any]]:
    yield vars(sys.modules["__main__"])
    for frame in reversed(list(frames.outwards(sys._getframe()))):
        if frames.origin(frame.f_code.co_filename) == USER:
            yield frame.f_locals
