"""A traced forward, rewritten and ready to call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx

from perfnb.fusion import channels_last, layout_cost_model, op_swaps, rewriting, rules
from perfnb.fusion.rules import Choice
from perfnb.fusion.tracing import Trace
from perfnb.kernels import usage

LAYOUT = "channels-last convolution"
LAYOUT_ONLY, LAYOUT_ALWAYS = "layout only", "layout always"
Forced = bool | str
"""True for every change, and False for those that a rule expects to gain. The two strings force
channels-last, with no kernel or with those that a rule picks."""
_SHAPES_KEPT = 256


def _function(graph: fx.Graph) -> Callable[..., Any]:
    """The graph as `forward(modules, *inputs)`. A GraphModule would hold on to old buffers."""
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(compile(code.src, "<perfnb: accelerated forward>", "exec"), scope)
    return scope["forward"]


class Region:
    def __init__(self, trace: Trace, forced: Forced) -> None:
        assert trace.graph is not None
        self._forced = forced
        self._inputs = trace.inputs
        self._modules = SimpleNamespace(**trace.modules)
        graph = deepcopy(trace.graph)
        self.changes: Counter[str] = Counter()
        if forced != LAYOUT_ONLY:
            self.changes = rewriting.use_kernels(graph, trace.modules, forced is True)
        self._unconverted = _function(graph)
        self._channels_last = None
        convolutions = rewriting.use_channels_last(graph, trace.modules)
        # For one convolution alone, converting there and back costs more than it saves.
        if convolutions > 1 or (convolutions and self.changes):
            self.changes[LAYOUT] = convolutions
            self._time_saved = lru_cache(_SHAPES_KEPT)(
                partial(layout_cost_model.nanoseconds_saved, deepcopy(graph), trace.modules)
            )
            rewriting.keep_gradients_plain(graph, trace.modules)
            self._channels_last = _function(graph)

    def accepts(self, args: tuple[Any, ...]) -> bool:
        return len(args) == self._inputs > 0 and all(type(a) is Tensor for a in args)

    def __call__(self, *inputs: Tensor) -> Any:
        if self._channels_last is None:
            return self._unconverted(self._modules, *inputs)
        with op_swaps.paused():
            x = max(inputs, key=Tensor.numel)
            choice = self._choose_layout(x, inputs)
            usage.count("layout", x, "channels-last" if choice.use else "unchanged", choice.why)
        return (self._channels_last if choice.use else self._unconverted)(self._modules, *inputs)

    def _choose_layout(self, x: Tensor, inputs: tuple[Tensor, ...]) -> Choice:
        if refusal := channels_last.refusal(x):
            return Choice(False, refusal)
        if self._forced:
            return rules.FORCED if self._forced is True else Choice(True, "channels_last=True")
        return rules.for_layout(x, lambda: self._time_saved(tuple(t.shape for t in inputs)))
