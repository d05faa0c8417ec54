"""The functions that replace ops in a traced graph. Each one picks the kernel or torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from perfnb.fusion import agreement, channels_last, rules
from perfnb.fusion.rules import Choice
from perfnb.kernels import usage
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.layouts import is_packed
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.norm.op import Norm
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling


def norm_of(module: nn.BatchNorm2d, x: Tensor) -> Norm:
    """Return what `module.forward` would pass to `batch_norm`, and count the batch as it does."""
    module._check_input_dim(x)
    momentum, tracking = module.momentum, module.training and module.track_running_stats
    if tracking and module.num_batches_tracked is not None:
        module.num_batches_tracked.add_(1)
        momentum = 1 / float(module.num_batches_tracked) if momentum is None else momentum
    mean, var = module.running_mean, module.running_var
    training = module.training or (mean is None and var is None)
    if module.training and not tracking:
        mean = var = None
    return Norm(mean, var, module.weight, module.bias, training, momentum or 0.0, module.eps)


def batch_norm(x: Tensor, norm: Any, activation: str, pooling: Any, forced: bool) -> Tensor:
    """`norm` and `pooling` are modules, or the arguments of the functional forms."""
    norm = norm_of(norm, x) if isinstance(norm, nn.BatchNorm2d) else Norm(*norm)
    pooling = None if pooling is None else _pooling(pooling)
    backward = _needs_gradient(x, norm.weight, norm.bias)
    use = _decide(
        norm_op.name_of(activation, pooling),
        x,
        norm_op.refusal(x, norm, pooling),
        forced,
        lambda: rules.for_batch_norm(x, norm.training, activation, pooling),
        lambda: agreement.batch_norm(
            x.dtype, is_packed(x), backward, norm.training, activation, pooling
        ),
    )
    return (norm_op.with_kernels if use else norm_op.with_accurate_torch)(
        x, norm, activation, pooling
    )


def max_pool(x: Tensor, pooling: Any, forced: bool) -> Tensor:
    pooling = _pooling(pooling)
    use = _decide(
        "max_pool2d",
        x,
        pool_op.refusal(x, pooling),
        forced,
        lambda: rules.for_max_pool(x),
        lambda: agreement.max_pool(x.dtype, is_packed(x), _needs_gradient(x), pooling),
    )
    return (pool_op.with_kernels if use else pool_op.with_torch)(x, pooling)


def convolution(x: Tensor, layer: nn.Conv2d, forced: bool | None) -> Tensor:
    """With `forced=None` no kernel is used, and only the weight's gradient keeps its layout."""
    weight, bias, geometry = layer.weight, layer.bias, (layer.stride, layer.padding)

    def as_usual() -> Tensor:
        return layer._conv_forward(x, channels_last.with_plain_gradient(weight), bias)

    if forced is None:
        return as_usual()
    if layer.padding == "same" and all(size % 2 for size in weight.shape[2:]):
        geometry = layer.stride, tuple(size // 2 for size in weight.shape[2:])
    ordinary = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    ordinary &= all(isinstance(pair, tuple) and len(pair) == 2 for pair in geometry)
    if not (ordinary and x.is_cpu and weight.requires_grad and torch.is_grad_enabled()):
        return as_usual()
    pixels = x.numel() / (weight.shape[1] * math.prod(layer.stride))
    use = _decide(
        "conv2d_weight_gradient",
        x,
        conv_op.refusal(x, weight, bias),
        forced,
        lambda: rules.for_weight_gradient(weight.shape, pixels),
        lambda: agreement.weight_gradient(weight.shape[2:], *geometry),
    )
    return conv_op.with_kernels(x, weight, bias, *geometry) if use else as_usual()


def _pooling(given: Any) -> Pooling:
    arguments = attrgetter(*Pooling._fields)(given) if isinstance(given, nn.MaxPool2d) else given
    return Pooling._make(tuple(v) if isinstance(v, list | tuple) else v for v in arguments)


def _needs_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _decide(
    name: str,
    x: Tensor,
    refusal: str | None,
    forced: bool,
    rule: Callable[[], Choice],
    agrees: Callable[[], bool],
) -> bool:
    """Decide whether to use the kernel, and record the choice and its reason in the run."""
    if refusal:
        choice = Choice(False, refusal)
    elif forced:
        choice = rules.FORCED
    elif (choice := rule()).use and not agrees():
        choice = Choice(False, "the kernel disagreed with torch in float64")
    usage.count(name, x, "numba" if choice.use else "torch", choice.why)
    return choice.use
