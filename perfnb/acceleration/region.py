"""A traced forward, rewritten and ready to call."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

from perfnb.acceleration import rewriting, trials
from perfnb.acceleration.choices import Choice, choose
from perfnb.acceleration.purity import is_constant
from perfnb.acceleration.tracing import Trace
from perfnb.kernels import backends, usage

LAYOUT = "channels-last convolution"
_TRIAL_PIXELS = {"cpu": 1 << 16, "cuda": 1 << 22}
_MIN_PIXELS = 1 << 9


def _function(graph: fx.Graph) -> Callable[..., Any]:
    """The graph as `forward(modules, *inputs)`. A GraphModule would hold on to old buffers."""
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(compile(code.src, "<perfnb: accelerated forward>", "exec"), scope)
    return scope["forward"]


class Region:
    def __init__(self, trace: Trace, forced: bool) -> None:
        assert trace.graph is not None
        self._stock, self._forced = trace.graph, forced
        self._inputs = trace.inputs
        self._modules = SimpleNamespace(**trace.modules)
        graph = rewriting.copied(trace.graph)
        self.changes: Counter[str] = rewriting.use_kernels(graph, trace.modules, forced)
        self._as_laid_out = _function(graph)
        self._channels_last = None
        convolutions = rewriting.use_channels_last(graph, trace.modules)
        # For one convolution alone, converting there and back costs more than it saves.
        if convolutions > 1 or (convolutions and self.changes):
            self.changes[LAYOUT] = convolutions
            rewriting.use_convolution_kernel(graph, trace.modules, forced)
            self._channels_last = _function(graph)
            called = [trace.modules[n.target] for n in trace.graph.nodes if n.op == "call_module"]
            text = trace.graph.python_code("self").src + repr(
                [_described(module) for module in called]
            )
            self._identity = hashlib.sha256(text.encode()).hexdigest()

    def accepts(self, args: tuple[Any, ...]) -> bool:
        return len(args) == self._inputs > 0 and all(type(a) is Tensor for a in args)

    def __call__(self, *inputs: Tensor) -> Any:
        if self._channels_last is None:
            return self._as_laid_out(self._modules, *inputs)
        x = max(inputs, key=Tensor.numel)
        choice = self._choose_layout(x, inputs)
        usage.count("layout", x, "channels-last" if choice.use else "unchanged", choice.why)
        return (self._channels_last if choice.use else self._as_laid_out)(self._modules, *inputs)

    def _choose_layout(self, x: Tensor, inputs: tuple[Tensor, ...]) -> Choice:
        if refusal := backends.refusal(x, dtypes=(torch.uint8, *backends.FLOATS)):
            return Choice(False, refusal)
        if self._forced:
            return Choice(True, "kernels=True")
        device = x.device.type
        pixels = x.numel() // (x.shape[1] if x.ndim == 4 else 1)
        if pixels < _MIN_PIXELS:
            return Choice(False, "the input is too small to gain")
        size = min(pixels, _TRIAL_PIXELS[device]).bit_length()
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        modes = torch.is_grad_enabled(), autocast, x.is_contiguous()
        rows = max(8, _TRIAL_PIXELS[device] * len(x) // pixels)
        question = "layout", self._identity, size, x.dtype, modes
        return choose(question, x.device, lambda: self._try_layout(inputs, rows, bool(autocast)))

    def _try_layout(self, inputs: tuple[Tensor, ...], rows: int, autocast: bool) -> Choice:
        """Torch's own ops in both layouts, on the first rows of the batch."""
        modules = vars(self._modules)
        graph = _without_dropout(self._stock)
        theirs = _function(graph)
        rewriting.use_channels_last(graph, modules)
        ours = _function(graph)

        def attempt(function: Callable[..., Any], count: int | None) -> trials.Attempt:
            copies = _sandbox(modules)
            sample = [x[:count] if x.ndim else x for x in inputs]
            sample = [x.detach().requires_grad_(x.requires_grad) for x in sample]
            sources = [*sample, *(p for module in copies.values() for p in module.parameters())]

            def run() -> list[Tensor]:
                result = function(SimpleNamespace(**copies), *(x.clone() for x in sample))
                outputs = _tensors(result)
                return trials.with_gradients(outputs, sources)[: len(outputs)]

            return run

        with trials.apart():
            count: int | None = rows
            try:
                expected = (stock := attempt(theirs, count))()
            except (RuntimeError, IndexError, ValueError):  # the model may need its whole batch
                count = None
                expected = (stock := attempt(theirs, count))()
            try:
                found = (candidate := attempt(ours, count))()
            except RuntimeError as error:
                return Choice(False, f"it failed in a trial ({error!s:.100})")
            coarse = (
                autocast or any(t.dtype != torch.float32 for t in expected) or inputs[0].is_cuda
            )
            if not trials.agree(found, expected, coarse):
                return Choice(False, "it disagreed with the model's own layout in a trial")
            return trials.race(candidate, stock, inputs[0].device)


def _described(module: nn.Module) -> Any:
    settings = {name: value for name, value in vars(module).items() if is_constant(value)}
    settings.pop("training")
    return type(module).__name__, {
        name: value for name, value in settings.items() if not callable(value)
    }


def _tensors(result: Any) -> list[Tensor]:
    values: list[Any] = []
    fx.node.map_aggregate(result, values.append)
    return [value for value in values if isinstance(value, Tensor)]


def _without_dropout(graph: fx.Graph) -> fx.Graph:
    """A trial must not draw from the global generator, which a prefetch thread may be using."""
    graph = rewriting.copied(graph)
    for node in list(graph.nodes):
        if node.op == "call_function" and "dropout" in node.target.__name__:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    return graph


def _sandbox(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Copies with their own parameters and buffers, in eval mode unless they are batch norms."""
    copies = {}
    for key, module in modules.items():
        twin = copies[key] = object.__new__(type(module))
        twin.__dict__.update(module.__dict__)
        twin.training = module.training and isinstance(module, nn.modules.batchnorm._BatchNorm)
        twin._modules = {}
        twin._parameters = {
            name: None if p is None else nn.Parameter(p.detach().clone(), p.requires_grad)
            for name, p in module._parameters.items()
        }
        twin._buffers = {
            name: None if b is None else b.clone() for name, b in module._buffers.items()
        }
    return copies
