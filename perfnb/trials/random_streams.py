"""Finds the private random streams that a job draws from, so that they can be restored."""

from __future__ import annotations

import itertools
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from perfnb.probes.frames import is_users
from perfnb.probes.memory_growth import attributes

Access = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A getter and its setter."""

_DEPTH = 8
_MOST_OBJECTS = 20_000
_SHORT = 32
"""A longer list holds samples, and not datasets or transforms."""
_LEAVES = (torch.Tensor, np.ndarray, ModuleType, str, bytes, int, float, type(None))


def attribute(owner: Any, name: str) -> Access:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def private_streams(sources: Iterable[Any]) -> Iterator[Access]:
    """Yield the generators that `sources` can reach, and the epoch counters of their samplers."""
    seen: dict[int, Any] = {}
    queue = deque((source, _DEPTH) for source in sources)
    while queue and len(seen) < _MOST_OBJECTS:
        value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        if type(value) in (dict, OrderedDict, set) and not value:  # each nn.Module has a dozen
            continue
        seen[id(value)] = value
        if access := _stream(value):
            yield access
        elif depth:
            yield from _epoch_counters(value)
            queue.extend((child, depth - 1) for child in _children(value))


def _stream(value: Any) -> Access | None:
    kind = type(value)  # isinstance would run a proxy's own code
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if issubclass(kind, np.random.Generator):
        return attribute(value.bit_generator, "state")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate, value.setstate
    return None


def _epoch_counters(value: Any) -> Iterator[Access]:
    own = attributes(value)
    if hasattr(type(value), "__iter__"):
        for name in own:
            if str(name).strip("_") == "epoch" and type(own[name]) is int:
                yield partial(own.__getitem__, name), partial(own.__setitem__, name)


def _children(value: Any) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        yield from itertools.islice(value.values() if issubclass(kind, dict) else value, _SHORT)
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif issubclass(kind, partial):
        yield from (value.func, value.args, value.keywords)
    elif kind is FunctionType:
        yield from _named_by(value)
    elif issubclass(kind, type):
        for members in (list(vars(base).values()) for base in value.__mro__):
            if any(type(m) is FunctionType and is_users(m.__code__) for m in members):
                yield from members  # only of the classes that the user wrote
    else:
        yield kind
    yield from attributes(value).values()


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Yield what a user's function refers to. A library's generators may name temporary files."""
    if not is_users(function.__code__):
        yield getattr(function, "__wrapped__", None)
        return
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
