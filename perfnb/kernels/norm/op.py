"""The torch interface of batch norm and of its fused forms."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.kernels import backends, usage
from perfnb.kernels.layouts import dense, is_packed
from perfnb.kernels.norm import channels_last
from perfnb.kernels.norm.autograd import measure, normalize
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling, window_for


class Norm(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm`, after the input."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`: `(input - mean) / sqrt(var + eps) * weight + bias`."""
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps)
    return _called_directly(input, norm, False, None)


def batch_norm_relu_pool(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    kernel_size: Any = 2,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d(relu(batch_norm(input, ...)), kernel_size, ...)`, with nothing full-size between.

    `kernel_size=None` leaves the pool out. ResNet's is `kernel_size=3, stride=2, padding=1`.
    """
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps)
    pooling = Pooling(kernel_size, stride, padding, dilation, ceil_mode)
    return _called_directly(input, norm, True, None if kernel_size is None else pooling)


def name_of(relu: bool, pooling: Pooling | None) -> str:
    return "batch_norm" + ("_relu" if relu else "") + ("" if pooling is None else "_pool")


def _called_directly(x: Tensor, norm: Norm, relu: bool, pooling: Pooling | None) -> Tensor:
    why = refusal(x, norm, pooling)
    usage.count(name_of(relu, pooling), x, "torch" if why else "numba", why or "called directly")
    return (with_torch if why else with_kernels)(x, norm, relu, pooling)


def refusal(x: Tensor, norm: Norm, pooling: Pooling | None) -> str | None:
    vectors = norm[:4]
    if why := backends.refusal(x, *vectors):
        return why
    if x.ndim > 4 and not x.is_contiguous():
        return "there is no kernel for this layout"
    if (
        x.ndim < 2
        or x.numel() == x.shape[1]
        or not norm.eps > 0
        or not isinstance(norm.momentum, float | int)
        or (norm.running_mean is None) != (norm.running_var is None)
        or (norm.running_mean is None and not norm.training)
        or any(t is not None and t.shape != (x.shape[1],) for t in vectors)
        or any(t is not None and t.requires_grad for t in vectors[:2])
        or (pooling is not None and x.ndim != 4)
    ):
        return "there is no kernel for these arguments"
    return None if pooling is None else pool_op.refusal(x, pooling)


def with_torch(x: Tensor, norm: Norm, relu: bool, pooling: Pooling | None) -> Tensor:
    return _activate_and_pool(F.batch_norm(x, *norm), relu, pooling)


def with_accurate_torch(x: Tensor, norm: Norm, relu: bool, pooling: Pooling | None) -> Tensor:
    """`with_torch`, but as accurate on channels-last input as torch is on NCHW."""
    at_risk = norm.training and x.is_cpu and x.dtype == torch.float32
    if not (at_risk and x.layout == torch.strided and is_packed(x)) or refusal(x, norm, None):
        return with_torch(x, norm, relu, pooling)
    x = dense(x, True)
    mean, var = channels_last.moments(x.detach())
    _update_running_statistics(norm, x, mean, var)
    out = channels_last.Normalize.apply(x, norm.weight, norm.bias, mean, var, norm.eps)
    return _activate_and_pool(out, relu, pooling)


def _activate_and_pool(out: Tensor, relu: bool, pooling: Pooling | None) -> Tensor:
    out = out.relu_() if relu else out
    return out if pooling is None else F.max_pool2d(out, *pooling)


def with_kernels(x: Tensor, norm: Norm, relu: bool, pooling: Pooling | None) -> Tensor:
    mean, var, weight, bias, training, _, eps = norm
    window = [] if pooling is None else window_for(pooling, x.shape)
    x, gain = dense(x, is_packed(x)), None if weight is None else weight.detach()
    stats, winners, places = measure(x.detach(), gain, window, bool(training))
    if training:
        _update_running_statistics(norm, x, stats[0], stats[1])
    elif mean is not None and var is not None:
        stats = torch.stack([mean, var]).float()
    return normalize(x, weight, bias, stats, winners, places, eps, relu, window, bool(training))


def _update_running_statistics(norm: Norm, x: Tensor, mean: Tensor, var: Tensor) -> None:
    if norm.running_mean is not None and norm.running_var is not None:
        count = x.numel() // x.shape[1]
        _blend(norm.running_mean, mean, norm.momentum)
        _blend(norm.running_var, var * (count / (count - 1)), norm.momentum)  # kept unbiased


def _blend(running: Tensor, new: Tensor, momentum: float) -> None:
    # Update through .data, which like torch leaves the version counter alone. An earlier call of
    # the same layer may have saved this tensor for its backward pass.
    target = running if torch.compiler.is_compiling() else running.data
    if running.dtype == torch.float32:
        target.mul_(1 - momentum).add_(new, alpha=momentum)
    else:  # round only once
        target.copy_(torch.add(running.float() * (1 - momentum), new, alpha=momentum))
