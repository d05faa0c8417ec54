"""A module's forward as a torch.fx graph, down to stock layers.

fx's own tracer patches `nn.Module` for the whole process while it runs, which would catch a
prefetch thread's transforms. Here the forward runs on stand-ins, and the model is untouched.
"""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer

from perfnb.fusion.purity import PurityCheck, Untraceable

_STOCK_FILES = frozenset(
    f"torch.nn.modules.{name}"
    for name in (
        "activation batchnorm conv dropout flatten instancenorm linear normalization padding "
        "pixelshuffle pooling upsampling"
    ).split()
)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's forward."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state.get("_compiled_call_impl")
    )


def _is_stock(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.__module__ in _STOCK_FILES
        and not module._modules
        and not kind.__name__.startswith("Fractional")  # which draws even in eval mode
    )


@dataclass
class Trace:
    """Nodes name modules by their key in `modules`. If `graph` is None, `problem` says why."""

    graph: fx.Graph | None = None
    problem: str = ""
    inputs: int = 0
    modules: dict[str, nn.Module] = field(default_factory=dict)
    purity: PurityCheck = field(default_factory=PurityCheck)
    structures: list[tuple[nn.Module, Any]] = field(default_factory=list)

    def still_holds(self) -> bool:
        """Whether tracing again would give the same result."""
        is_unchanged = all(_structure(m) == before for m, before in self.structures)
        return is_unchanged and self.purity.still_holds()


def _structure(module: nn.Module) -> tuple[Any, ...]:
    state = module.__dict__
    absent = [v is None for table in ("_parameters", "_buffers") for v in state[table].values()]
    return type(module), has_hooks(module), list(state["_modules"].items()), absent


class _Proxy(fx.Proxy):
    """Keeps `x += y` in place, where fx would record `x = x + y` and leave aliases unchanged."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


def _in_place(name: str) -> Any:
    # Wrapped, or fx would emit `size *= 2`, which rebinds a name that later nodes still use.
    def apply(a: Any, b: Any) -> Any:
        return getattr(operator, name)(a, b)

    def record(self: fx.Proxy, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", apply, (self, other), {})

    apply.__name__ = apply.__qualname__ = f"in_place_{name}"
    setattr(_Proxy, f"__{name}__", record)
    return apply


IN_PLACE = {
    name: _in_place(name)
    for name in "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor".split()
}


class _NoRealTensors(torch.overrides.TorchFunctionMode):
    """Stops the trace if the code creates a tensor, which would be frozen into the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[bool] = []
        fx.node.map_aggregate((args, kwargs), lambda a: found.append(isinstance(a, fx.Proxy)))
        if not any(found):
            raise Untraceable(f"it makes a tensor with {getattr(func, '__name__', func)}")
        return func(*args, **(kwargs or {}))


class _SkipInitSubclass:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Hide the subclass from the user's own `__init_subclass__`, which may register it."""


def subclass(kind: Any, members: dict[str, Any]) -> Any:
    """Calling the subclass, as slicing does, makes a `kind`. Use `object.__new__` for instances."""
    inherited = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    inherited["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)
    if hasattr(kind, "__del__"):  # it would clean up what the original still uses
        inherited["__del__"] = lambda _: None
    return type(kind)(kind.__name__, (_SkipInitSubclass, kind), {**inherited, **members})


@cache
def _stand_in_class(kind: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        tracer, original = self.__dict__["_perfnb"]
        return tracer.call(original, self, args, kwargs)

    return subclass(kind, {"__call__": call})


class _Tracer(GraphAppendingTracer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(fx.Graph())
        self._trace = trace
        self._keys: dict[nn.Module, str] = {}
        self._stand_ins: dict[nn.Module, Any] = {}
        self.tensors: list[fx.Node] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def stand_in(self, module: nn.Module) -> Any:
        """A copy of `module` with proxies for parameters and buffers, whose calls are traced."""
        if module not in self._stand_ins:
            key = self._keys[module] = f"m{len(self._keys)}"
            self._trace.modules[key] = module
            self._trace.structures.append((module, _structure(module)))
            kind: Any = type(module)
            copy = self._stand_ins[module] = object.__new__(_stand_in_class(kind))
            state = copy.__dict__
            state.update(module.__dict__, _perfnb=(self, module))
            for table in ("_parameters", "_buffers"):
                state[table] = {
                    name: None if value is None else self._tensor(f"{key}.{name}")
                    for name, value in state[table].items()
                }
            state["_modules"] = {
                name: None if child is None else self.stand_in(child)
                for name, child in module._modules.items()
            }
        return self._stand_ins[module]

    def release(self) -> None:
        """The stand-ins refer back to the tracer, and that cycle would keep the weights alive."""
        self._stand_ins.clear()

    def _tensor(self, path: str) -> fx.Proxy:
        self.tensors.append(self.graph.get_attr(path))
        return self.proxy(self.tensors[-1])

    def call(self, module: nn.Module, copy: Any, args: Any, kwargs: Any) -> Any:
        kind = type(module)
        if has_hooks(module) or kind.__call__ is not nn.Module.__call__:
            raise Untraceable(f"a {kind.__name__} in it has hooks")
        if _is_stock(module):
            return self.create_proxy("call_module", self._keys[module], args, kwargs)
        self._trace.purity.read(kind.forward, module)
        return kind.forward(copy, *args, **kwargs)


def required_inputs(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [
        p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]


def trace(module: nn.Module) -> Trace:
    """Trace `module` as if called with one tensor for each required argument."""
    result = Trace()
    tracer = _Tracer(result)
    try:
        count = len(required_inputs(module))
        inputs = [tracer.proxy(tracer.graph.placeholder(f"x{i}")) for i in range(count)]
        if not _is_stock(module):  # check first: an impure module then needs no guards
            result.purity.read(type(module).forward, module)
        copy = tracer.stand_in(module)
        with _NoRealTensors():
            output = copy(*inputs)
        tracer.graph.output(tracer.create_arg(output))
    except (Untraceable, fx.proxy.TraceError) as error:
        is_ours = isinstance(error, Untraceable)
        result.problem = str(error) if is_ours else "it branches or loops on a tensor"
    except Exception as error:  # noqa: BLE001 - user code can fail on a proxy in any way
        result.problem = f"tracing raised {type(error).__name__}"
    else:
        for node in tracer.tensors:
            if not node.users:
                tracer.graph.erase_node(node)
        named = (n.target for n in tracer.graph.nodes if n.op in ("get_attr", "call_module"))
        used = {target.partition(".")[0] for target in named}
        result.modules = {key: module for key, module in result.modules.items() if key in used}
        result.graph, result.inputs = tracer.graph, len(inputs)
    tracer.release()
    return result
