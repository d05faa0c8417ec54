"""Checks a kernel against torch in float64, once in each process, before `"auto"` first uses it.

This catches a kernel that was compiled wrongly for this machine. The sample is small and comes from
a private generator, so the verdict never depends on the user's data, shapes or random state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels import usage
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.layouts import dense
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling

Op = Callable[..., Sequence[Tensor]]
Normal = Callable[..., Tensor]

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""The largest error allowed in a result, as a share of its largest value."""
_BATCH, _CHANNELS, _SIZE = 2, 40, (29, 31)
"""Odd sizes, just large enough to run on threads, so that no serial version is compiled."""


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _images(normal: Normal, pooling: Pooling | None, dtype: torch.dtype, packed: bool) -> Tensor:
    height, width = _SIZE
    if pooling is not None:
        kernel, dilation = (np.broadcast_to(v, 2) for v in (pooling.kernel_size, pooling.dilation))
        height, width = (_SIZE + (kernel - 1) * dilation).tolist()
    # Multiples of a quarter tie often and exactly, and rounding moves none of them across a ReLU.
    values = (normal(_BATCH, _CHANNELS, height, width) * 4 + 2).round() / 4
    return dense(values.to(dtype), packed)


@cache
def batch_norm(
    dtype: torch.dtype,
    packed: bool,
    backward: bool,
    training: bool,
    activation: str,
    pooling: Pooling | None,
) -> bool:
    def run(op: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        mean, var = bias.detach().flip(0), weight.detach().abs() + 0.5
        return [
            op(x, norm_op.Norm(mean, var, weight, bias, training), activation, pooling),
            mean,
            var,
        ]

    def inputs(normal: Normal) -> list[Tensor]:
        return [_images(normal, pooling, dtype, packed), normal(_CHANNELS), normal(_CHANNELS)]

    ours, theirs = partial(run, norm_op.with_kernels), partial(run, norm_op.with_torch)
    return _agree(ours, theirs, inputs, backward)


@cache
def max_pool(dtype: torch.dtype, packed: bool, backward: bool, pooling: Pooling) -> bool:
    return _agree(
        lambda x: [pool_op.with_kernels(x, pooling)],
        lambda x: [pool_op.with_torch(x, pooling)],
        lambda normal: [_images(normal, pooling, dtype, packed)],
        backward,
    )


@cache
def weight_gradient(kernel: tuple[int, int], stride: Any, padding: Any) -> bool:
    def inputs(normal: Normal) -> list[Tensor]:
        size = [(n - 1) * s + k for n, s, k in zip(_SIZE, stride, kernel, strict=True)]
        x, outputs = dense(normal(_BATCH, 3, *size), True), 3 * conv_op.LANES
        return [x, normal(outputs, 3, *kernel), normal(outputs)]

    return _agree(
        lambda *leaves: [conv_op.with_kernels(*leaves, stride, padding)],  # type: ignore[call-arg]
        lambda *leaves: [conv_op.with_torch(*leaves, stride, padding)],  # type: ignore[call-arg]
        inputs,
        True,
    )


def _agree(ours: Op, theirs: Op, make: Callable[[Normal], list[Tensor]], backward: bool) -> bool:
    with (
        usage.setting_up("Checking kernels against torch"),
        # The caller may be in any mode, or inside activation checkpointing or offloading.
        torch.inference_mode(False),
        torch.set_grad_enabled(backward),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        normal = partial(_normal, torch.Generator().manual_seed(0))
        inputs = make(normal)
        exact = [t.double().requires_grad_(backward) for t in inputs]
        inputs = [t.requires_grad_(backward) for t in inputs]
        found, expected = list(ours(*inputs)), list(theirs(*exact))
        if [t.shape for t in found] != [t.shape for t in expected]:
            return False
        if backward:
            # The upstream gradient must be random. With the output as its own gradient, a batch
            # norm's input gradient cancels to zero, and only rounding errors would be compared.
            upstream = normal(*found[0].shape).to(found[0].dtype)
            found += torch.autograd.grad(found[0], inputs, upstream)
            expected += torch.autograd.grad(expected[0], exact, upstream.double())
        tolerance = _TOLERANCES[inputs[0].dtype]
        return all(
            bool((a - b).abs().max() <= tolerance * b.abs().max())
            for a, b in zip(found, expected, strict=True)
        )
