"""Estimates from shapes alone whether channels-last makes a traced region faster on the CPU.

Channels-last speeds up pools, batch norms and most convolutions. Against that, activations are
transposed on the way in and out, and weights in every call. So the answer depends on the model.

The constants are nanoseconds saved or spent on one core, forward and backward together. They were
measured op by op, and only the sign of their sum is used.
"""

from __future__ import annotations

import math
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, fx, nn

from perfnb.fusion import call_sites, channels_last, rewriting, rules
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.pool.window import Pooling

_SAVED_PER_ELEMENT = {
    # On large feature maps, and on small ones, whose short rows vectorise badly in NCHW.
    "pointwise convolution": (0.1, 1.0),
    "convolution": (0.7, 0.7),
    "convolution in a kernel": (2.0, 2.0),
    "one-channel convolution": (2.7, 2.7),
    "3×3 depthwise convolution": (0.6, 4.0),
    "other grouped convolution": (15.0, 15.0),
    "batch norm": (0.8, 3.5),
    "batch norm in torch": (-2.0, 3.5),  # with the extra passes that keep it accurate
    "max-pool": (4.0, 6.0),
}
_SPENT_PER_TRANSPOSED_ELEMENT = 6.0
_SPENT_PER_WEIGHT = 4.0
_SPENT_PER_CONVOLUTION = 50_000
_SPENT_PER_BATCH_NORM = 500_000
_SPENT_PER_REGION = 1_000_000
"""A rewritten forward's own cost, and a margin for the error of these estimates."""
_FEWEST_CHANNELS = 8
"""Channels-last vectorises across channels, so fewer gain nothing."""
_NORMS = call_sites.batch_norm, call_sites.batch_norm_and_add
_CONV2D_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"


class _Value(NamedTuple):
    """Roughly what a node returns. Padding is ignored, and unknown ops keep their input's size."""

    batch: int
    channels: int
    area: float
    packed: bool = False

    @property
    def elements(self) -> float:
        return self.batch * self.channels * self.area

    def saved_in(self, op: str) -> float:
        is_small = self.area < rules.MIN_NCHW_WIDTH**2
        gains = self.packed and self.channels >= _FEWEST_CHANNELS
        return _SAVED_PER_ELEMENT[op][is_small] * self.elements if gains else 0

    def transposing(self) -> float:
        return _SPENT_PER_TRANSPOSED_ELEMENT * self.elements if self.channels > 1 else 0


def nanoseconds_saved(graph: fx.Graph, modules: rewriting.Modules, shapes: Any) -> float:
    """Estimate the gain for a graph rewritten by `use_channels_last`, at these input shapes."""

    def resolved(given: Any) -> Any:
        is_attribute = isinstance(given, fx.Node) and given.op == "get_attr"
        return attrgetter(given.target)(namespace) if is_attribute else given

    namespace, saved, values = SimpleNamespace(**modules), -float(_SPENT_PER_REGION), {}
    for node, shape in zip(graph.find_nodes(op="placeholder"), shapes, strict=True):
        channels, rest = (shape[1], shape[2:]) if len(shape) == 4 else (1, shape[1:])
        values[node] = _Value(math.prod(shape[:1]), channels, math.prod(rest))
    for node in graph.nodes:
        sources = [values[source] for source in node.all_input_nodes if source in values]
        if not sources or rewriting.asks_only_size(node) or node.target is channels_last.are_plain:
            continue
        x, kind = max(sources, key=attrgetter("elements")), rewriting.kind_of(node, modules)
        module = modules[node.target] if node.op == "call_module" else None
        if kind is channels_last.leave:
            saved -= x.transposing()
            x = x._replace(packed=False)
        elif isinstance(module, nn.Conv2d):
            gain, x = _convolution(x, module.weight, module.stride, module.groups)
            saved += gain
        elif kind is F.conv2d:
            given = dict(zip(_CONV2D_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
            weight, groups = given["weight"], given.get("groups", 1)
            if weight.target is channels_last.with_plain_gradient:
                weight = resolved(weight.args[0])
            if isinstance(weight, Tensor) and weight.ndim == 4 and isinstance(groups, int):
                gain, x = _convolution(x, weight, given.get("stride"), groups)
                saved += gain
        elif kind in (*_NORMS, call_sites.max_pool):
            if x.packed and kind in _NORMS:
                has_kernel = x.elements >= rules.LEAST_FOR_A_NORM_KERNEL
                saved += x.saved_in("batch norm" if has_kernel else "batch norm in torch")
                saved -= _SPENT_PER_BATCH_NORM
            pool = None if kind is call_sites.batch_norm_and_add else resolved(node.args[-2])
            if pool is not None:
                saved += x.saved_in("max-pool")
                pool = pool if isinstance(pool, nn.MaxPool2d) else Pooling(*pool)
                x = x._replace(area=x.area / _area(pool.stride or pool.kernel_size))
        else:
            x = _resized(x, module, node)
        values[node] = x
    return saved


def _convolution(x: _Value, weight: Tensor, stride: Any, groups: int) -> tuple[float, _Value]:
    """Return the nanoseconds saved, and the convolution's output."""
    x = x._replace(channels=weight.shape[1] * groups)
    spent = _SPENT_PER_CONVOLUTION + (0 if x.packed else x.transposing())
    x, out = x._replace(packed=True), _Value(x.batch, len(weight), x.area / _area(stride), True)
    is_pointwise = weight.shape[2:] == (1, 1)
    method = conv_op.method_for(weight.shape, conv_op.Geometry(_sides(stride), groups=groups))
    sizes = x.elements, True, weight.shape, out.batch * out.area
    has_kernel = method is not None and rules.for_convolution(method, *sizes, True).use
    if not (is_pointwise or has_kernel):
        spent += _SPENT_PER_WEIGHT * weight.numel()
    if has_kernel:
        op = "convolution in a kernel"
    elif groups > 1:
        is_depthwise = weight.shape[1:] == (1, 3, 3)
        op = "3×3 depthwise convolution" if is_depthwise else "other grouped convolution"
    elif x.channels == 1:
        op = "one-channel convolution"
    else:
        op = "pointwise convolution" if is_pointwise else "convolution"
    saved = x.saved_in(op) + out.saved_in(op)
    return saved - spent, out


def _resized(x: _Value, module: nn.Module | None, node: fx.Node) -> _Value:
    if isinstance(module, nn.ConvTranspose2d):
        return x._replace(channels=module.out_channels, area=x.area * _area(module.stride))
    if isinstance(module, nn.AdaptiveAvgPool2d) or node.target is F.adaptive_avg_pool2d:
        return x._replace(area=1)
    if isinstance(module, nn.AvgPool2d):
        return x._replace(area=x.area / _area(module.stride))
    factor = getattr(module, "scale_factor", node.kwargs.get("scale_factor"))
    return x._replace(area=x.area * _area(factor))


def _sides(step: Any) -> Any:
    """Return a stride or scale factor as a pair, which is (1, 1) if it is not a constant."""
    pair = list(step) if isinstance(step, list | tuple) else [step]
    known = pair and all(isinstance(side, int | float) and side > 0 for side in pair)
    return (pair[0], pair[-1]) if known else (1, 1)


def _area(step: Any) -> float:
    return math.prod(_sides(step))
