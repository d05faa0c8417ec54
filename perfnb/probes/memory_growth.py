"""Finds the variables that grow from step to step, and by how many bytes."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perfnb.probes import autograd_graph
from perfnb.records.facts import GrowingVariable

_MAX_OBJECTS, _MAX_DEPTH, _MAX_NODES = 3000, 3, 20_000
_ITEMS_WEIGHED, _MOST_ITEMS_WEIGHED = 8, 4096
_SMALL_DICT = 64
_CONTAINERS = (list, deque, dict)


@dataclass
class _Trend:
    kind: str
    identity: tuple[int, ...]
    first: tuple[int, int]
    """A step, and the length at that step."""
    last: tuple[int, int]
    rises: int = 0
    looks_since_rise: int = 0
    restarted: bool = False
    item_bytes: float = 0.0
    item_nodes: float = 0.0


class MemoryGrowth:
    """Tracks variables' lengths over time. One that is ever emptied or replaced is ignored."""

    def __init__(self) -> None:
        self._trends: dict[str, _Trend] = {}

    def look(self, step: int, variables: Mapping[str, Any]) -> None:
        for name, value in _growable(variables):
            trend = self._trends.get(name)
            if trend is not None and trend.restarted:
                continue
            identity, length = _measure(value)
            if _kind(value) == "sum" and length == _MAX_NODES:
                continue
            if trend is None:
                if length:
                    self._trends[name] = _Trend(
                        _kind(value), identity, (step, length), (step, length)
                    )
            elif (_kind(value), identity) != (trend.kind, trend.identity) or length < trend.last[1]:
                trend.restarted = True
            else:
                added, trend.last = length - trend.last[1], (step, length)
                trend.looks_since_rise = 0 if added else trend.looks_since_rise + 1
                if added:
                    trend.rises += 1
                    trend.item_bytes, trend.item_nodes = _weigh(value, added)

    def facts(self) -> list[GrowingVariable]:
        """Bytes and autograd nodes a step, for each variable that kept growing."""
        found = []
        for name, trend in self._trends.items():
            # An array is replaced at each step anyway, and may be longer by chance.
            rises, idle = (4, 0) if trend.kind == "array" else (2, 1)
            if trend.rises >= rises and trend.looks_since_rise <= idle and not trend.restarted:
                rate = (trend.last[1] - trend.first[1]) / (trend.last[0] - trend.first[0])
                size, nodes = rate * trend.item_bytes, rate * trend.item_nodes
                found.append(GrowingVariable(name=name, kind=trend.kind, bytes=size, nodes=nodes))
        return found


def _growable(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Containers, arrays and running sums, breadth first. No property or `__getattr__` is run."""
    waiting = deque((name, value, 0) for name, value in variables.items())
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_OBJECTS:
        name, value, depth = waiting.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, type | ModuleType | str | int | float):
            continue
        seen.add(id(value))
        if kind is Tensor:
            is_plain = value.layout is torch.strided and not (value.is_nested or value._is_view())
            if is_plain and (value.ndim or value.requires_grad):
                yield name, value
        elif kind is np.ndarray:
            if value.ndim and value.base is None:
                yield name, value
        elif issubclass(kind, _CONTAINERS):
            if kind is not deque or value.maxlen is None:
                yield name, value
            if issubclass(kind, dict) and dict.__len__(value) <= _SMALL_DICT and depth < _MAX_DEPTH:
                items = [(k, v) for k, v in list(dict.items(value)) if type(k) is str]
                waiting += [(f"{name}[{key!r:.40}]", item, depth + 1) for key, item in items]
        elif depth < _MAX_DEPTH:
            state = attributes(value)
            if issubclass(kind, nn.Module):
                children = state.get("_modules", {}).items()
                waiting += [(f"{name}.{key}", child, depth) for key, child in children]
            public = [(k, v) for k, v in list(state.items()) if str(k)[:1] != "_"]
            waiting += [(f"{name}.{key}", item, depth + 1) for key, item in public]


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__` without running any of its code."""
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return state if isinstance(state, dict) else {}


def _base(container: Any) -> Any:
    return next(kind for kind in _CONTAINERS if issubclass(type(container), kind))


def _kind(value: Any) -> str:
    if type(value) in (Tensor, np.ndarray):
        return "array" if value.ndim else "sum"
    return "dict" if _base(value) is dict else "list"


def _measure(value: Any) -> tuple[tuple[int, ...], int]:
    """Return an identity, which changes if the value is replaced, and the value's length."""
    if _kind(value) == "array":
        return tuple(value.shape[1:]), value.shape[0]
    if _kind(value) == "sum":
        return (), sum(
            1 for _ in itertools.islice(autograd_graph.nodes([value.grad_fn]), _MAX_NODES)
        )
    base = _base(value)
    return (id(value), *map(id, itertools.islice(base.__iter__(value), 1))), base.__len__(value)


def _weigh(value: Any, added: int) -> tuple[float, float]:
    """The mean bytes and autograd nodes of the newest items, not shared with older items."""
    if _kind(value) == "array":
        return value.nbytes / value.shape[0], 0.0
    if _kind(value) == "sum":
        return 0.0, 1.0
    nbytes, nodes = _weigh_newest(value, min(added, _ITEMS_WEIGHED))
    if not nbytes and added > _ITEMS_WEIGHED:  # rows of one batch, as `extend` adds them
        nbytes = _weigh_newest(value, min(added, _MOST_ITEMS_WEIGHED))[0]
    return nbytes, nodes


def _weigh_newest(value: Any, count: int) -> tuple[float, float]:
    base = _base(value)
    newest_first = reversed(dict.values(value)) if base is dict else base.__reversed__(value)
    items = list(itertools.islice(newest_first, count + _ITEMS_WEIGHED))
    counter = _SizeCounter()
    counter.add(items[count:], 0)
    counter.bytes = counter.nodes = 0
    for item in items[:count]:
        counter.add(item, 1)
    return counter.bytes / count, counter.nodes / count


class _SizeCounter:
    def __init__(self) -> None:
        self.bytes = self.nodes = 0
        self._seen: set[Any] = set()

    def _once(self, key: Any, size: int) -> None:
        if key not in self._seen:
            self._seen.add(key)
            self.bytes += size

    def add(self, item: Any, depth: int) -> None:
        kind = type(item)
        if kind is Tensor:
            if item.layout is not torch.strided or item.is_meta:
                return
            storage = item.untyped_storage()
            self._once(storage._cdata, storage.nbytes())
            if not item._is_view():
                walk = autograd_graph.nodes([item.grad_fn], self._seen)
                self.nodes += sum(1 for _ in itertools.islice(walk, _MAX_NODES))
        elif kind is np.ndarray:
            owner = item.base if type(item.base) is np.ndarray else item
            self._once(id(owner), owner.nbytes)
        elif (
            id(item) not in self._seen
            and len(self._seen) < _MAX_NODES
            and not issubclass(kind, type | ModuleType)
        ):
            plain = kind in (str, bytes, bytearray, int, float, list, tuple, dict)
            self._once(id(item), sys.getsizeof(item) if plain else object.__sizeof__(item))
            if depth <= _MAX_DEPTH:
                for inner in _contents(item):
                    self.add(inner, depth + 1)


def _contents(item: Any) -> list[Any]:
    for base in (list, tuple, deque):
        if issubclass(type(item), base):
            return list(itertools.islice(base.__iter__(item), _MAX_OBJECTS))
    return list(dict.values(item if issubclass(type(item), dict) else attributes(item)))
