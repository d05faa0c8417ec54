"""Checks a kernel against torch in float64, once in each process, before `"auto"` first uses it.

This catches a kernel that was compiled wrongly for this machine. The sample is small and comes from
a private generator, so the verdict never depends on the user's data, shapes or random state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfnb.kernels import usage
from perfnb.kernels.attention import op as attention_op
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.crop.op import crop_boxes
from perfnb.kernels.crop.reference import crop_with_torch
from perfnb.kernels.dropout import op as dropout_op
from perfnb.kernels.layouts import dense
from perfnb.kernels.matmul import op as linear_op
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling

Op = Callable[..., Sequence[Tensor]]
Normal = Callable[..., Tensor]

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""The largest error allowed in a result, as a share of its largest value."""
_CHECKING = "Checking kernels against torch"
_BATCH, _CHANNELS, _SIZE = 2, 40, (29, 31)
"""Odd sizes, large enough to run on threads."""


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


def batch_norm(
    dtype: torch.dtype,
    packed: bool,
    backward: bool,
    training: bool,
    activation: str,
    pooling: Pooling | None,
    adds: bool = False,
) -> bool:
    def run(op: Any, x: Tensor, weight: Tensor, bias: Tensor, *residual: Tensor) -> list[Tensor]:
        mean, var = bias.detach().flip(0), weight.detach().abs() + 0.5
        norm = norm_op.Norm(mean, var, weight, bias, training)
        return [op(x, norm, activation, pooling, *residual), mean, var]

    def inputs(normal: Normal) -> list[Tensor]:
        images = partial(_images, normal, pooling, dtype, packed)
        return [images(), normal(_CHANNELS), normal(_CHANNELS), *([images()] if adds else [])]

    ours, theirs = partial(run, norm_op.with_kernels), partial(run, norm_op.with_torch)
    return _agree(ours, theirs, inputs, backward)


def max_pool(dtype: torch.dtype, packed: bool, backward: bool, pooling: Pooling) -> bool:
    return _agree(
        lambda x: [pool_op.with_kernels(x, pooling)],
        lambda x: [pool_op.with_torch(x, pooling)],
        lambda normal: [_images(normal, pooling, dtype, packed)],
        backward,
    )


_CONVOLUTIONS: dict[str, list[Any]] = {  # the shapes of the input and weight, and the geometry
    "winograd": [
        ((_BATCH, 20, *_SIZE), (_CHANNELS, 20, 3, 3), (1, 1), (1, 0)),
        ((1, 200, 2, 3), (168, 200, 3, 3), (1, 1), (1, 1)),
    ],
    "depthwise": [((_BATCH, 40, *_SIZE), (40, 1, 3, 5), (2, 1), (1, 2), (1, 1), 40)],
    "direct": [((_BATCH, 20, *_SIZE), (_CHANNELS, 20, 3, 5), (2, 1), (1, 2))],
}


def convolution(method: str) -> bool:
    def agrees(shape: Any, weight_shape: Any, *rest: Any) -> bool:
        geometry = conv_op.Geometry(*rest)
        return _agree(
            lambda x, weight, bias: [conv_op.with_kernels(x, weight, bias, geometry, method)],
            lambda x, weight, bias: [conv_op.with_torch(x, weight, bias, geometry)],
            lambda normal: [normal(*shape), normal(*weight_shape), normal(weight_shape[0])],
            True,
        )

    return all(agrees(*case) for case in _CONVOLUTIONS[method])


def linear() -> bool:
    return _agree(
        lambda x, weight, bias: [linear_op.with_kernels(x, weight, bias)],
        lambda x, weight, bias: [torch.addmm(bias, x, weight.T)],
        lambda normal: [normal(77, 300), normal(531, 300), normal(531)],
        True,
    )


def crop(dtype: torch.dtype) -> bool:
    with usage.setting_up(_CHECKING), usage.observed_by(None):
        normal = partial(_normal, torch.Generator().manual_seed(0))
        images = (normal(_BATCH, 3, *_SIZE).abs() * 40).to(dtype)
        boxes = torch.tensor([[1, -2, 3, 0], [0, 4, -1, 1]], device="cpu")
        given = images, _SIZE, boxes, normal(3), normal(3).abs() + 1
        return torch.equal(crop_boxes(*given), crop_with_torch(*given))


def _torchs_mask(shape: Any, p: float, generator: torch.Generator) -> Tensor:
    """As torch's dropout draws it. That takes no generator, and the global one is the user's."""
    noise = torch.empty(shape, dtype=torch.float32, device="cpu")
    return noise.bernoulli_(1 - p, generator=generator).bool()


def _after_some_draws() -> torch.Generator:
    generator = torch.Generator().manual_seed(1)
    torch.rand(7, generator=generator, dtype=torch.float32, device="cpu")
    return generator


def dropout() -> bool:
    """Also whether this torch draws the same masks, and leaves its generator in the same state."""
    ours, theirs, p = _after_some_draws(), _after_some_draws(), 0.3
    return _agree(
        lambda x: [dropout_op.with_kernels(x, p, ours)],
        lambda x: [x * dropout_op.noise(_torchs_mask(x.shape, p, theirs), p)],
        lambda normal: [normal(_BATCH, _CHANNELS, *_SIZE)],
        True,
    ) and torch.equal(ours.get_state(), theirs.get_state())


def attention() -> bool:
    ours, theirs, p = _after_some_draws(), _after_some_draws(), 0.3

    def in_torch(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        kept = _torchs_mask((*q.shape[:3], k.shape[2]), p, theirs)
        return [attention_op.with_given_mask((q, k, v, None, kept), p, True, 0.2)]

    return dropout() and _agree(
        lambda q, k, v: [attention_op.with_kernels(q, k, v, None, p, True, 0.2, ours)],
        in_torch,
        lambda normal: [normal(_BATCH, 3, 77, 20) for _ in "qkv"],
        True,
    )


def _agree(ours: Op, theirs: Op, make: Callable[[Normal], list[Tensor]], backward: bool) -> bool:
    with (
        usage.setting_up(_CHECKING),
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
