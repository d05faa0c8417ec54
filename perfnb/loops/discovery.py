"""Finds the models, optimizers and loaders that the user's loop works with."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch

from perfnb.fusion.module_alias import original_of
from perfnb.recording.recorder import Recorder
from perfnb.speedups.target import Target, variable_of

PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_MOST_NAMES = 8


class FoundJob:
    """The user's objects, in the order first seen. They are held weakly.

    A model is an outermost module with parameters that is called with gradients on. An optimizer
    counts once it steps, and a loader once it is iterated, whether for training or for validation.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.seen: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._recorder = recorder
        self._names: dict[str, dict[int, str]] = {"model": {}, "optimizer": {}, "loader": {}}
        self._training_loader = 0
        self._device = torch.device("cpu")

    def add(self, kind: str, found: Any) -> None:
        """Add an object whose id is not in `seen`. The id is dropped when the object is freed."""
        self.seen[id(found)] = kind, weakref.ref(found, partial(self.seen.pop, id(found)))
        if kind == "model":
            self._device = next(found.parameters()).device
        elif kind == "loader" and not self._names["optimizer"]:
            self._training_loader = id(found)  # validation may come first, as in Lightning
        if len(self._names[kind]) < _MOST_NAMES:
            with self._recorder.aside():
                # A `faster` block inside this one calls an alias of the user's model.
                name = variable_of(found) or variable_of(original_of(found))
                self._names[kind][id(found)] = name or ""

    def target(self) -> Target:
        """The objects that are still alive, and the names of those that are not, too."""
        loaders = sorted(self.loaders, key=lambda loader: id(loader) != self._training_loader)
        names = {kind: list(found.values()) for kind, found in self._names.items()}
        training = self._names["loader"].get(self._training_loader, "")
        names["val_loader"] = [name for name in names["loader"] if name != training]
        names["loader"] = [training]
        models = [m.module if isinstance(m, PARALLEL) else m for m in self.models]
        return Target(
            models, self.optimizers, loaders, self._device, variables=names, own_loop=True
        )

    def _alive(self, kind: str) -> list[Any]:
        found = [ref() for its_kind, ref in self.seen.copy().values() if its_kind == kind]
        return [one for one in found if one is not None]

    models = property(partial(_alive, kind="model"))
    optimizers = property(partial(_alive, kind="optimizer"))
    loaders = property(partial(_alive, kind="loader"))
