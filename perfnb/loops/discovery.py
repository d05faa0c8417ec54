"""Finds the models, optimizers and loaders that the user's loop works with."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class FoundJob:
    """The user's objects, in the order first seen. They are held weakly.

    A model is an outermost module with parameters that is called with gradients on. An optimizer
    counts once it steps, and a loader once it is iterated, whether for training or for validation.
    """

    def __init__(self, on_found: Callable[[Any], None]) -> None:
        self.seen: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._on_found = on_found

    def add(self, kind: str, found: Any) -> None:
        """Add an object whose id is not in `seen`. The id is dropped when the object is freed."""
        self.seen[id(found)] = kind, weakref.ref(found, partial(self.seen.pop, id(found)))
        self._on_found(found)

    def _alive(self, kind: str) -> list[Any]:
        found = [ref() for its_kind, ref in self.seen.copy().values() if its_kind == kind]
        return [one for one in found if one is not None]

    models = property(partial(_alive, kind="model"))
    optimizers = property(partial(_alive, kind="optimizer"))
    loaders = property(partial(_alive, kind="loader"))
