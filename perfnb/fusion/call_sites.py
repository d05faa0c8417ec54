"""The functions that replace ops in a traced graph. Each one picks the kernel or torch."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from perfnb.fusion import agreement, channels_last, op_swaps, rules
from perfnb.fusion.choosing import decide
from perfnb.kernels.backends import needs_gradient
from perfnb.kernels.layouts import is_dense, is_packed
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.norm import residual as residual_op
from perfnb.kernels.norm.formulas import ACTIVATIONS
from perfnb.kernels.norm.op import Norm
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling, hashable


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


def batch_norm(
    x: Tensor, norm: Any, activation: str, pooling: Any, forced: bool, residual: Any = None
) -> Tensor:
    """`norm` and `pooling` are modules, or the arguments of the functional forms."""
    with op_swaps.paused():
        norm = norm_of(norm, x) if isinstance(norm, nn.BatchNorm2d) else Norm(*norm)
        pooling, adds = None if pooling is None else _pooling(pooling), residual is not None
        kind = needs_gradient(x, norm.weight, norm.bias), norm.training, activation, pooling, adds
        if decide(
            norm_op.name_of(activation, pooling, adds),
            x,
            norm_op.refusal(x, norm, pooling),
            forced,
            lambda: rules.for_batch_norm(x, norm.training, activation, pooling),
            lambda: (agreement.batch_norm, x.dtype, is_packed(x), *kind),
        ):
            return norm_op.with_kernels(x, norm, activation, pooling, residual)
        if not adds:
            return norm_op.with_accurate_torch(x, norm, activation, pooling)
        out = norm_op.with_accurate_torch(x, norm, "identity", None).add_(residual)
        return ACTIVATIONS[activation].with_torch(out)


def batch_norm_and_add(
    x: Tensor, residual: Any, norm: Any, add: str, activation: str, forced: bool
) -> Tensor:
    """`add` is a key of `_ADDITIONS`. It matters if the operands differ in shape or layout."""
    with op_swaps.paused():
        if x.ndim == 4 and residual_op.fits(x, residual) and is_dense(x, is_packed(x)):
            return batch_norm(x, norm, activation, None, forced, residual)
        out = _ADDITIONS[add](batch_norm(x, norm, "identity", None, forced), residual)
        return ACTIVATIONS[activation].with_torch(out)


_ADDITIONS: dict[str, Callable[[Any, Any], Tensor]] = {
    "in place": Tensor.add_,
    "norm first": lambda out, residual: out + residual,
    "norm second": lambda out, residual: residual + out,
}


def max_pool(x: Tensor, pooling: Any, forced: bool) -> Tensor:
    with op_swaps.paused():
        pooling = _pooling(pooling)
        use = decide(
            "max_pool2d",
            x,
            pool_op.refusal(x, pooling),
            forced,
            lambda: rules.for_max_pool(x),
            lambda: (agreement.max_pool, x.dtype, is_packed(x), needs_gradient(x), pooling),
        )
        return (pool_op.with_kernels if use else pool_op.with_torch)(x, pooling)


def convolution(x: Tensor, layer: nn.Conv2d | nn.ConvTranspose2d) -> Tensor:
    """The layer on channels-last input, with its weight's gradient in the weight's own layout."""
    weight: Tensor = layer.weight
    if isinstance(layer, nn.ConvTranspose2d):
        rest: Any = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
        return F.conv_transpose2d(x, channels_last.with_plain_gradient(weight), layer.bias, *rest)
    if not op_swaps.is_active():  # which sees to that itself
        weight = channels_last.with_plain_gradient(weight)
    return layer._conv_forward(x, weight, layer.bias)


def _pooling(given: Any) -> Pooling:
    arguments = attrgetter(*Pooling._fields)(given) if isinstance(given, nn.MaxPool2d) else given
    return hashable(arguments)
