"""The torch interface of batch norm and of its fused forms."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.kernels import backends, usage
from perfnb.kernels.layouts import dense, is_packed
from perfnb.kernels.norm import channels_last, running
from perfnb.kernels.norm.autograd import steps_for
from perfnb.kernels.norm.formulas import ACTIVATIONS
from perfnb.kernels.norm.residual import NormalizeAndAdd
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
    return _called_directly(input, norm, "identity", None)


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
    return _called_directly(input, norm, "relu", None if kernel_size is None else pooling)


def name_of(activation: str, pooling: Pooling | None, adds: bool = False) -> str:
    name = "batch_norm" + "_add" * adds + f"_{activation}" * (activation != "identity")
    return name if pooling is None else f"{name}_pool"


def _called_directly(x: Tensor, norm: Norm, activation: str, pooling: Pooling | None) -> Tensor:
    why = refusal(x, norm, pooling)
    usage.count(
        name_of(activation, pooling), x, "torch" if why else "numba", why or "called directly"
    )
    return (with_torch if why else with_kernels)(x, norm, activation, pooling)


def refusal(x: Tensor, norm: Norm, pooling: Pooling | None) -> str | None:
    vectors = norm[:4]
    if why := backends.refusal(x, *vectors):
        return why
    # The kernels take these as bare pointers.
    unreadable = not all(
        t is None or (type(t) in (Tensor, torch.nn.Parameter) and t.is_contiguous())
        for t in (vectors if backends.device_kind(x) == "cuda" else vectors[:2])
    )
    if unreadable or (x.ndim > 4 and not x.is_contiguous()):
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


def with_torch(
    x: Tensor, norm: Norm, activation: str, pooling: Pooling | None, residual: Tensor | None = None
) -> Tensor:
    out = F.batch_norm(x, *norm)
    return _activate_and_pool(out if residual is None else out + residual, activation, pooling)


def with_accurate_torch(x: Tensor, norm: Norm, activation: str, pooling: Pooling | None) -> Tensor:
    """`with_torch`, but as accurate on channels-last input as torch is on NCHW."""
    at_risk = norm.training and x.is_cpu and x.dtype == torch.float32
    if not (at_risk and x.layout == torch.strided and is_packed(x)) or refusal(x, norm, None):
        return with_torch(x, norm, activation, pooling)
    x = dense(x, True)
    mean, var = channels_last.moments(x.detach())
    tracked = running.untracked(norm.running_mean), running.untracked(norm.running_var)
    running.update(*tracked, norm.momentum, x, mean, var)
    out = channels_last.Normalize.apply(x, norm.weight, norm.bias, mean, var, norm.eps)
    return _activate_and_pool(out, activation, pooling)


def _activate_and_pool(out: Tensor, activation: str, pooling: Pooling | None) -> Tensor:
    out = ACTIVATIONS[activation].with_torch(out)
    return out if pooling is None else F.max_pool2d(out, *pooling)


def with_kernels(
    x: Tensor, norm: Norm, activation: str, pooling: Pooling | None, residual: Tensor | None = None
) -> Tensor:
    """A `residual` is added before the activation. It must fit, and there must be no pool."""
    mean, var, weight, bias, training, momentum, eps = norm
    window, training = [] if pooling is None else window_for(pooling, x.shape), bool(training)
    x, gain = dense(x, is_packed(x)), None if weight is None else weight.detach()
    updated = (running.untracked(mean), running.untracked(var)) if training else (None, None)
    measure, normalize = steps_for(x)
    stats, winners, places = measure(x.detach(), gain, *updated, momentum, window, training)
    if not training and mean is not None and var is not None:
        stats = torch.stack([mean, var])  # a copy, since they may change before the backward pass
    if residual is not None:
        return NormalizeAndAdd.apply(x, weight, bias, residual, stats, eps, activation, training)
    return normalize(x, weight, bias, stats, winners, places, eps, activation, window, training)
