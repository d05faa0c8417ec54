"""Counts the steps that the loops on the user's stack will make, from their source."""

from __future__ import annotations

import ast
import linecache
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from perfnb.loops.expressions import Scope, Unknown, assigned, name_of
from perfnb.loops.unwinding import backward_jumps
from perfnb.probes import frames

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_UNCOUNTED = (ast.While, ast.AsyncFor, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.ExceptHandler)
_TRAINS = ("backward", "fit", "mark_step")
_MOST_ITERATIONS = 5_000_000
"""A condition is not evaluated for each iteration of a longer loop."""


@dataclass
class Count:
    """What the frames so far, from the outermost on, say about the innermost's current call."""

    loops: list[int] = field(default_factory=list)
    """For each loop around it, the iterations that reach it."""
    iterations: int = 0
    reached: Any = True
    """For each of the innermost loop's `iterations`, or for all, whether it reaches the call."""
    may_be_fewer: bool = False
    has_unread_condition: bool = False
    trains_beside: bool = False
    """Whether the body of the innermost loop so far may also train somewhere else."""
    varying: set[str] = field(default_factory=set)
    caller: tuple[Scope, ast.Call] | None = None

    @property
    def total(self) -> int:
        return math.prod(self.loops)


def is_in_a_loop(frame: FrameType) -> bool:
    return any(start <= frame.f_lasti <= end for end, start in backward_jumps(frame.f_code).items())


def add_frame(count: Count, frame: FrameType, block_line: int | None = None) -> None:
    """Add the loops of one of the user's frames, or those inside its `with` at `block_line`."""
    path, scope = _path_to_call(frame, block_line), Scope(frame)
    call = path[-1]
    assert isinstance(call, ast.Call)
    if any(name_of(node) == "map" for node in ast.walk(call)):  # a loop that has no frame
        raise Unknown
    _find_varying(count, scope, frame, path)
    for node, child in pairwise(path):
        if isinstance(node, _UNCOUNTED):
            raise Unknown
        if isinstance(node, ast.For) and child in node.body:
            _add_loop(count, scope, node)
        elif count.loops and isinstance(node, _BRANCHES) and child is not getattr(node, "test", 0):
            _add_branch(count, scope, node, child)
        _note_definitions(scope, node, child)
        others = [part for part in ast.iter_child_nodes(node) if part is not child]
        if count.loops:
            count.trains_beside |= _may_train(others, scope, call)
            before = (part for part in others if _start(part) < _start(child))
            count.may_be_fewer |= any(map(_leaves, before))
        elif _may_train(_run_later(node, child), scope, call):
            raise Unknown
    is_global = frame.f_code.co_name == "<module>"
    count.varying |= {name for name in scope.varying if name[0] == "." or is_global}
    count.caller = scope, call


def _add_loop(count: Count, scope: Scope, loop: ast.For) -> None:
    if count.trains_beside:
        raise Unknown
    changed, scope.counters = assigned([loop]), {}
    scope.varying |= set(changed)
    count.iterations, count.reached = scope.length(loop.iter), True
    count.loops.append(count.iterations)
    count.may_be_fewer |= any(map(_leaves, loop.body))
    if count.iterations <= _MOST_ITERATIONS:
        counter = scope.counter(loop)
        scope.counters = {name: v for name, v in counter.items() if changed.count(name) == 1}
    scope.forget(changed)


def _start(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)


def _statements_around(node: ast.AST, child: ast.AST) -> list[ast.AST]:
    lists = [getattr(node, name, None) for name in ("body", "orelse")]
    return next((found for found in lists if isinstance(found, list) and child in found), [child])


def _run_later(node: ast.AST, child: ast.AST) -> list[ast.AST]:
    """Return the statements of `node` that run after `child`."""
    own = _statements_around(node, child)
    later = own[own.index(child) + 1 :]
    return later + (node.orelse + node.finalbody if isinstance(node, ast.Try) else [])


def _path_to_call(frame: FrameType, block_line: int | None) -> list[ast.AST]:
    """Return the nodes from the frame's function, or its `with` block, down to its current call."""
    code = frame.f_code
    _, line, _, column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them already
            tree = ast.parse("".join(linecache.getlines(code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):  # the file has changed
        raise Unknown from None
    pending: list[list[ast.AST]] = [[tree]]
    while pending:
        path = pending.pop()
        node = path[-1]
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (line, column):
            break
        pending += ([*path, child] for child in ast.iter_child_nodes(node))
    else:
        raise Unknown
    starts = [at for at, node in enumerate(path) if isinstance(node, (ast.Module, *_FUNCTIONS))]
    path = path[starts[-1] :]
    if block_line is None:
        return path
    for at, node in enumerate(path):
        if isinstance(node, ast.With) and node.lineno <= block_line <= node.body[0].lineno:
            return path[at:]
    raise Unknown


def _find_varying(count: Count, scope: Scope, frame: FrameType, path: list[ast.AST]) -> None:
    """Find the names that depend on the loops of the callers."""
    code, names = frame.f_code, assigned(path[:1])
    own = code.co_varnames + code.co_cellvars
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if not count.loops or count.caller is None:
        return
    caller, call = count.caller
    scope.varying = (count.varying - set(own)) | (caller.varying & set(code.co_freevars))
    is_method = parameters[:1] in (("self",), ("cls",))
    given = [*zip(parameters[is_method:], call.args, strict=False)]
    given += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
    if is_method:
        given.append((parameters[0], call.func))
    for name, argument in given:
        if caller.varies(argument):
            is_unpacked = isinstance(argument, ast.Starred) or name not in parameters
            scope.varying |= set(own) if is_unpacked else {name}
    # Each call assigns these anew, so only their definitions can show that they stay the same.
    scope.varying |= set(names)


def _note_definitions(scope: Scope, node: ast.AST, child: ast.AST) -> None:
    """Follow the assignments that run between the start of `node` and its `child`."""
    statements = _statements_around(node, child)
    for part in [*getattr(node, "items", ()), *statements[: statements.index(child)]]:
        scope.forget(assigned([part]))
        match part:
            case ast.Assign([ast.Name(name)], value) | ast.withitem(value, ast.Name(name)):
                scope.definitions[name] = value


def _add_branch(count: Count, scope: Scope, node: ast.AST, child: ast.AST) -> None:
    """Keep only the iterations for which a condition holds, as with gradient accumulation."""
    try:
        if not isinstance(node, ast.If) or count.iterations > _MOST_ITERATIONS:
            raise Unknown
        holds = scope.truth(node.test)
        if holds.shape not in ((), (count.iterations,)):
            raise Unknown
    except Unknown:
        count.may_be_fewer = count.has_unread_condition = True
        return
    count.reached = count.reached & (holds if child in node.body else ~holds)
    count.loops[-1] = int(np.count_nonzero(np.broadcast_to(count.reached, count.iterations)))


def _leaves(node: ast.AST, in_inner_loop: bool = False) -> bool:
    """Whether this code may skip an iteration of the loop around it, or end that loop."""
    if isinstance(node, ast.Break | ast.Continue):
        return not in_inner_loop
    if isinstance(node, ast.Return | ast.Raise):
        return True
    if isinstance(node, ast.Call) and name_of(node.func) in ("exit", ".exit", "quit"):
        return True
    in_inner_loop |= isinstance(node, ast.For | ast.While)
    children = () if isinstance(node, _FUNCTIONS) else ast.iter_child_nodes(node)
    return any(_leaves(child, in_inner_loop) for child in children)


def _may_train(nodes: Iterable[ast.AST], scope: Scope, own: ast.Call) -> bool:
    """Whether this code seems to make steps of its own."""
    for call in (n for top in nodes for n in ast.walk(top) if isinstance(n, ast.Call)):
        name = (name_of(call.func) or "").lstrip(".")
        if name in _TRAINS or ast.dump(call.func) == ast.dump(own.func):
            return True
        if name in ("step", "train") and isinstance(call.func, ast.Attribute):
            owner, text = scope.current(call.func.value), ast.unparse(call.func.value).lower()
            kind = type(owner)
            if name == "step" and (issubclass(kind, Optimizer | GradScaler) or "optim" in text):
                return True
            if name == "train" and "trainer" in text and not issubclass(kind, nn.Module):
                return True
        owner = scope.current(call.func.value) if isinstance(call.func, ast.Attribute) else None
        if _function_trains(scope.current(call.func), type(owner), set()):
            return True
    return False


def _function_trains(function: Any, owner: type, seen: set[Any]) -> bool:
    while type(function) is FunctionType and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    if type(function) is not FunctionType or function in seen:
        return False
    seen.add(function)
    if not frames.is_users(function.__code__):
        return False
    names = set(_names(function.__code__))
    known = (function.__globals__, *map(vars, owner.__mro__))
    callees = (space.get(name) for name in names for space in known)
    return not names.isdisjoint(_TRAINS) or any(_function_trains(f, owner, seen) for f in callees)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
