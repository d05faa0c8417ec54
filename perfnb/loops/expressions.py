"""Works out values and lengths from the user's source and variables, without running their code."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Size, Tensor
from torch.utils.data import DataLoader, IterableDataset

from perfnb.data.images.loader import Images
from perfnb.data.iterables import length
from perfnb.data.prefetch import prefetch
from perfnb.probes import frames
from perfnb.records.diagnosis import USER

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
}
_PURE = (int, min, max, range, math.ceil, math.floor)
_CONTAINERS = (list, tuple, range, dict, set, Size, np.ndarray, Tensor)
_MISSING = object()


class Unknown(Exception):
    """The source and the variables do not settle the answer."""


def name_of(node: ast.AST) -> str | None:
    """Return the name that a node reads or writes: `x` for a variable, `.x` for an attribute."""
    if isinstance(node, ast.Subscript):
        return name_of(node.value)
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def assigned(nodes: Iterable[ast.AST]) -> list[str]:
    stores = (n for top in nodes for n in ast.walk(top) if type(getattr(n, "ctx", 0)) is ast.Store)
    return [name for store in stores if (name := name_of(store))]


def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is None or frames.origin(file) == USER


class Scope:
    """Evaluates expressions in one frame. Anything that it cannot be sure of raises `Unknown`."""

    def __init__(self, frame: FrameType) -> None:
        self.variables = {**frame.f_builtins, **frame.f_globals, **frames.locals_of(frame)}
        self.varying: set[str] = set()
        """The names whose values may differ in later iterations."""
        self.definitions: dict[str, ast.expr] = {}
        """The expressions that names were last given, where that is certain."""
        self.counters: dict[str, Any] = {}
        """For the innermost loop's counter, an array of all its values."""

    def varies(self, node: ast.AST) -> bool:
        return any(name_of(part) in self.varying for part in ast.walk(node))

    def forget(self, names: Iterable[str]) -> None:
        """Drop the definitions of these names, and those that use them."""
        names = set(names)
        for name, definition in list(self.definitions.items()):
            if not names.isdisjoint([name, *map(name_of, ast.walk(definition))]):
                del self.definitions[name]

    def current(self, node: ast.expr) -> Any:
        """Return what a name or an attribute is at this moment, or None."""
        try:
            if isinstance(node, ast.Attribute):
                return _attribute(self.current(node.value), node.attr)
        except Unknown:
            return None
        return self.variables.get(node.id) if isinstance(node, ast.Name) else None

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name) if name in self.counters:
                return self.counters[name]
            case ast.Name(id=name) if name in self.varying:
                return self._through_definition(name, self.value)
            case ast.Name(id=name) if name in self.variables:
                return self.variables[name]
            case ast.Attribute(value=owner, attr=name) if name_of(node) not in self.varying:
                return _attribute(self.value(owner), name)
            case ast.Subscript(value=owner, slice=key):
                items, index = self.value(owner), self.value(key)
                if type(items) in (dict, list, tuple, Size) and type(index) in (int, str):
                    return _applied(operator.getitem, items, index)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _applied(_operator(op), self.number(left), self.number(right))
            case ast.UnaryOp(op, operand):
                return _applied(_operator(op), self.number(operand))
            case ast.Call(ast.Attribute(owner, "size"), [axis], []):
                return self.value(ast.Subscript(ast.Attribute(owner, "shape"), axis))
            case ast.Call(callee, arguments, []):
                function = self.current(callee)
                if function is len and len(arguments) == 1:
                    return self.length(arguments[0])
                if any(function is pure for pure in _PURE):
                    return _applied(function, *map(self.number, arguments))
        raise Unknown

    def truth(self, node: ast.expr) -> np.ndarray[Any, Any]:
        """Evaluate a condition, for each value of the counter if it depends on that."""
        if isinstance(node, ast.BoolOp):
            return np.asarray(functools.reduce(_operator(node.op), map(self.truth, node.values)))
        return np.asarray(self.number(node), bool)

    def number(self, node: ast.expr) -> Any:
        found = self.value(node)
        is_array = type(found) is np.ndarray and found.dtype != object and bool(self.counters)
        if type(found) in (int, float, bool) or issubclass(type(found), np.generic) or is_array:
            return found
        raise Unknown

    def length(self, node: ast.expr) -> int:
        """Return how many items a loop over this expression gets."""
        match node:
            case ast.Name(id=name) if name in self.varying:
                return int(self._through_definition(name, self.length))
            case ast.List(items) | ast.Tuple(items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return len(items)
            case ast.Call(callee, [first, *_] as arguments):
                function = self.current(callee)
                if function is zip:
                    return min(map(self.length, arguments))
                if _is_trange(function):
                    return len(_applied(range, *map(self.number, arguments)))
                passes_on = any(function is f for f in (enumerate, reversed, iter, prefetch))
                if passes_on or (_is_from_tqdm(function) and isinstance(function, type)):
                    return self.length(first)
        return _length(self.value(node))

    def counter(self, loop: ast.For) -> dict[str, Any]:
        """Return the loop's counter, if it has one, with all the values that it takes."""
        source, count = loop.iter, self.length(loop.iter)
        for _ in range(4):  # look through tqdm, and a name for it
            if isinstance(source, ast.Name) and source.id in self.definitions:
                source = self.definitions[source.id]
            elif isinstance(source, ast.Call) and isinstance(
                bar := self.current(source.func), type
            ):
                source = source.args[0] if _is_from_tqdm(bar) and source.args else source
        match loop.target, source:
            case ast.Tuple([ast.Name(id=name), _]), ast.Call(callee, [_, *rest], keywords):
                if self.current(callee) is enumerate:
                    start = [*rest, *(keyword.value for keyword in keywords), ast.Constant(0)][0]
                    return {name: self.number(start) + np.arange(count)}
            case ast.Name(id=name), ast.Call(callee, arguments):
                if (function := self.current(callee)) is range or _is_trange(function):
                    return {name: np.arange(*map(self.number, arguments))}
        return {}

    def _through_definition(self, name: str, evaluate: Callable[[ast.expr], Any]) -> Any:
        if name not in self.definitions:
            raise Unknown
        definition = self.definitions.pop(name)  # it may mention the name again
        try:
            return evaluate(definition)
        finally:
            self.definitions[name] = definition


def _operator(node: ast.AST) -> Callable[..., Any]:
    if type(node) not in _OPERATORS:
        raise Unknown
    return _OPERATORS[type(node)]


def _applied(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with np.errstate(all="raise"):
            return function(*arguments)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        raise Unknown from None


def _attribute(owner: Any, name: str) -> Any:
    """Read a stored attribute. A property or `__getattr__` would run code, and so is unknown."""
    if name == "shape" and type(owner) in (Tensor, np.ndarray):
        return owner.shape
    found = inspect.getattr_static(owner, name, _MISSING)
    if type(found) is MemberDescriptorType:
        found = getattr(owner, name, _MISSING)
    if found is _MISSING or (type(owner) is not ModuleType and type(found) is property):
        raise Unknown
    return found


def _is_from_tqdm(found: Any) -> bool:
    is_named = type(found) is FunctionType or issubclass(type(found), type)
    return is_named and str(found.__module__).partition(".")[0] == "tqdm"


def _is_trange(found: Any) -> bool:
    return _is_from_tqdm(found) and found.__name__ in ("trange", "tnrange")


def _length(found: Any) -> int:
    kind = type(found)
    if _is_from_tqdm(kind):
        return _length(vars(found).get("iterable"))
    is_sized = kind in _CONTAINERS or kind is Images
    if issubclass(kind, DataLoader) and not is_users(kind):
        # This asks the dataset for its length, as torch's samplers do in each epoch. A stream, or a
        # sampler of the user's, may give another number of batches than it says.
        samplers = found.sampler, found.batch_sampler
        is_stream = isinstance(found.dataset, IterableDataset)
        is_sized = not is_stream and not any(s is not None and is_users(type(s)) for s in samplers)
    if not is_sized or (count := length(found)) is None:
        raise Unknown
    return count
