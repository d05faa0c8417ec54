"""Subclasses of users' module classes, for twins and stand-ins."""

from __future__ import annotations

from typing import Any


class _Unannounced:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Comes before the user's own, which may keep a registry of classes."""


def subclass(kind: Any, members: dict[str, Any]) -> Any:
    """Instances come from `object.__new__`. Calling the class, as slicing does, makes a `kind`."""
    inherited = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    inherited["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)
    return type(kind)(kind.__name__, (_Unannounced, kind), {**inherited, **members})
