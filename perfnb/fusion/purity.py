"""Whether a module's `forward` can be traced without changing what it does.

A trace runs the Python once, and keeps only the tensor operations. That is wrong for code that
prints, counts, draws a random number, enters a context or reads something that later changes. So
the code is read first, and only what is known to be harmless passes.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import math
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

_GUARDS = torch._assert, torch.jit.is_scripting
_BUILTINS = (
    abs,
    dict,
    enumerate,
    float,
    len,
    list,
    max,
    min,
    range,
    reversed,
    sum,
    super,
    tuple,
    zip,
)
_EFFECTS = re.compile(
    r"(STORE|DELETE)_(ATTR|GLOBAL|SUBSCR|SLICE)|IMPORT_NAME|.*_WITH|WITH_.*|PUSH_EXC_INFO"
)
_UNSAFE_NAMES = re.compile(
    r".*(rand|bernoulli|multinomial|gumbel|rrelu|poisson|fractional|attention|hook|backward).*"
    r"|(normal|log_normal|uniform|exponential|geometric|cauchy)_?|retain_grad|data|grad|grad_fn|__\w+__"
)
_ALSO_TENSOR_METHODS = frozenset("bfloat16 cpu cuda double float half to type".split())
_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype)
_MISSING = object()


class Untraceable(Exception):
    """The code cannot be traced safely. The message says why."""


@cache
def _torch_functions() -> frozenset[Any]:
    overridable = torch.overrides.get_overridable_functions()
    unlisted = (getattr(nn.functional, n) for n in "hardsigmoid hardswish sigmoid tanh".split())
    return frozenset([*overridable[torch], *overridable[nn.functional], *unlisted, *_GUARDS])


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if isinstance(value, _CONSTANT_TYPES):
        return True
    return (
        inspect.isroutine(value)
        and (value in _torch_functions() or getattr(math, value.__name__, None) is value)
        and not _UNSAFE_NAMES.fullmatch(value.__name__)
    )


def is_from_torch(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] == "torch"


def _is_class_of(owner: nn.Module, value: Any) -> bool:
    return isinstance(value, type) and isinstance(owner, value)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {name for part in _code_within(code) for name in part.co_names} if code else set()


def _compares_identity(code: CodeType, instruction: dis.Instruction) -> bool:
    """Whether this is an `is` test against anything but a constant such as None."""
    earlier = (i for i in dis.get_instructions(code) if i.offset < instruction.offset)
    return instruction.opname == "IS_OP" and list(earlier)[-1].opname != "LOAD_CONST"


def checks_identity(kind: type) -> bool:
    """Whether `kind.forward`, or what it calls by name, could tell an alias from its original."""
    waiting, seen = [base.__dict__.get("forward") for base in kind.__mro__], set()
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen or is_from_torch(function):
            continue
        seen.add(function)
        for code in _code_within(function.__code__):
            for i in dis.get_instructions(code):
                if (
                    (i.opname == "LOAD_GLOBAL" and i.argval in ("type", "id"))
                    or (i.opname == "LOAD_ATTR" and i.argval == "__class__")
                    or _compares_identity(code, i)
                ):
                    return True
            for name in code.co_names:
                waiting += inspect.getattr_static(kind, name, None), function.__globals__.get(name)
    return False


class PurityCheck:
    """Checks bytecode for side effects, and collects the values that a trace assumes."""

    def __init__(self) -> None:
        self.assumed: list[tuple[dict[str, Any], str, Any]] = []
        """(namespace, name, value), to be checked before each call."""
        self._seen: set[tuple[Any, nn.Module]] = set()

    def still_holds(self) -> bool:
        return all(space.get(name, _MISSING) is value for space, name, value in self.assumed)

    def read(self, function: Any, owner: nn.Module) -> None:
        if not isinstance(function, FunctionType):
            raise Untraceable(f"it calls a {type(function).__name__}")
        if (function, owner) in self._seen:
            return
        self._seen.add((function, owner))
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            if name != "__class__" and not _is_class_of(owner, cell.cell_contents):
                raise Untraceable(f"it uses {name} from an enclosing function")
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not is_constant(defaults):
            raise Untraceable("an argument has a default that can change")
        for code in _code_within(function.__code__):
            self._read_code(code, function.__globals__, owner)

    def _read_code(self, code: CodeType, scope: dict[str, Any], owner: nn.Module) -> None:
        package: Any = None
        for instruction in dis.get_instructions(code):
            kind, name = instruction.opname, instruction.argval
            is_attribute = kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
            if _EFFECTS.fullmatch(kind):
                raise Untraceable("it assigns, imports, catches or enters a context")
            if (
                is_attribute
                and _UNSAFE_NAMES.fullmatch(name)
                and not any(name in m._modules for m in owner.modules())
            ):
                raise Untraceable(f"it uses {name}")
            if _compares_identity(code, instruction):
                raise Untraceable("it compares objects by identity")
            if package is not None and not is_attribute:
                raise Untraceable(f"it passes {package.__name__} around")
            if kind == "LOAD_GLOBAL" or package is not None:
                space = scope if package is None else vars(package)
                value = space.get(name, getattr(builtins, name, _MISSING))
                package = value if isinstance(value, ModuleType) else None
                self._read_value(space, name, value, owner)
            elif is_attribute:
                # The bytecode does not say which object has this attribute, so check every module.
                for module in owner.modules():
                    self._read_attribute(module, name)

    def _read_value(self, space: dict[str, Any], name: str, value: Any, owner: nn.Module) -> None:
        if name in space:
            self.assumed.append((space, name, value))
        if isinstance(value, FunctionType) and not is_constant(value):
            if is_from_torch(value):
                raise Untraceable(f"it uses {name}")
            self.read(value, owner)
        elif not (
            isinstance(value, ModuleType)
            or is_constant(value)
            or any(value is allowed for allowed in _BUILTINS)
            or (isinstance(value, type) and issubclass(value, Exception))
            or _is_class_of(owner, value)
        ):
            raise Untraceable(f"it uses {name}")

    def _read_attribute(self, module: nn.Module, name: str) -> None:
        if name in vars(module):
            self._read_value(vars(module), name, vars(module)[name], module)
            return
        for base in () if name in _ALSO_TENSOR_METHODS else type(module).__mro__:
            # The methods of torch's containers only return children.
            if name in vars(base) and not (
                base in (nn.ModuleList, nn.ModuleDict) and name in ("items", "keys", "values")
            ):
                if base is nn.Module and name == "forward":
                    continue
                self.assumed.append((vars(module), name, _MISSING))  # it would shadow this one
                value = vars(base)[name]
                self._read_value(vars(base), name, getattr(value, "__func__", value), module)  # type: ignore[arg-type]
