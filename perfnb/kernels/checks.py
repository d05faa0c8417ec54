"""Checks each op's public function against torch, on any device, for `doctor` and the tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb import kernels
from perfnb.kernels import usage
from perfnb.kernels.norm import op as norm_op
from perfnb.records.checkup import require

LAST = torch.channels_last
RESNET_POOL = {"kernel_size": 3, "stride": 2, "padding": 1}
_LAYOUT = "the output has the wrong memory layout"


class Uses(list[usage.Use]):
    """Observes which way calls went, so that a silent fall back to torch cannot pass a check."""

    count: Any = list.append

    def setting_up(self, activity: str, note: str = "") -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def ran(self) -> set[str]:
        return {use[4] for use in self}


def in_numba(op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    with usage.observed_by(uses := Uses()):
        result = op(*args, **options)
    require(uses.ran == {"numba"}, f"the kernel did not run: {uses}")
    return result


def values(
    shape: Sequence[int],
    layout: str = "nchw",
    dtype: torch.dtype = torch.float32,
    kind: str = "normal",
    device: Any = "cpu",
    seed: int = 0,
) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator) * 3
    if kind != "normal":
        x = x.round()  # many ties
    if kind == "special":
        pick = torch.randint(12, shape, generator=generator)
        for number, value in enumerate((torch.nan, torch.inf, -torch.inf, -torch.inf)):
            x[pick == number] = value
    x = x.to(device, dtype)
    if layout == "sliced":
        return x.repeat_interleave(2, -1)[..., ::2]
    return x.to(memory_format=LAST) if layout == "last" else x


def assert_close(
    found: Sequence[Any], expected: Sequence[Any], dtype: torch.dtype, tolerance: float = 1e-4
) -> None:
    for a, b in zip(found, expected, strict=True):
        scale = max(1.0, float(b.detach().nan_to_num(0, 0, 0).abs().max()))
        limit = scale * (tolerance if dtype == torch.float32 else 0.02)
        torch.testing.assert_close(a.cpu().double(), b.double(), rtol=0, atol=limit, equal_nan=True)


def check_pool(x: Tensor, **pooling: Any) -> None:
    ours, theirs = x.detach().requires_grad_(), x.detach().cpu().float().requires_grad_()
    found, indices = in_numba(kernels.max_pool2d, ours, **pooling, return_indices=True)
    expected, expected_indices = F.max_pool2d(theirs.contiguous(), **pooling, return_indices=True)
    untracked = in_numba(kernels.max_pool2d, x.detach(), **pooling)
    for out in (found, untracked):
        torch.testing.assert_close(out.cpu(), expected.to(x.dtype), rtol=0, atol=0, equal_nan=True)
        require(out.is_contiguous() == F.max_pool2d(x, **pooling).is_contiguous(), _LAYOUT)
    require(torch.equal(indices.cpu(), expected_indices), "the indices differ from torch's")
    grad = values(found.shape, dtype=x.dtype, seed=1)
    found.backward(grad.to(x.device))
    expected.backward(grad.float())
    assert_close([ours.grad], [theirs.grad], x.dtype, 1e-6)


def stock_block(
    x: Tensor, *args: Any, pooling: Any = None, relu: bool = True, **options: Any
) -> Tensor:
    out = F.batch_norm(x, *args, **options)
    out = F.relu(out) if relu else out
    return F.max_pool2d(out, **pooling) if pooling else out


def our_block(
    x: Tensor, *args: Any, pooling: Any = None, relu: bool = True, **options: Any
) -> Tensor:
    if not relu:
        return kernels.batch_norm(x, *args, **options)
    options |= pooling or {"kernel_size": None}
    return kernels.batch_norm_relu_pool(x, *args, **options)


def norm_outcome(
    op: Callable[..., Tensor], x: Tensor, affine: bool = True, exact: bool = False, **options: Any
) -> list[Any]:
    """The output, the running statistics and every gradient. One weight is zero, some negative."""
    generator = torch.Generator().manual_seed(1)
    vectors = torch.randn(4, x.shape[1], generator=generator)
    vectors[1] = vectors[1].abs() + 0.5
    vectors[2, x.shape[1] // 2] *= x.shape[1] == 1
    rounded = x.dtype
    x, vectors = (x.cpu().double(), vectors.double()) if exact else (x, vectors.to(x.device))
    mean, var, weight, bias = (v.clone() for v in vectors)
    leaves = [t.detach().requires_grad_() for t in ((x, weight, bias) if affine else (x,))]
    out = op(leaves[0], mean, var, *leaves[1:], momentum=0.3, **options)
    out.backward(torch.randn(out.shape, generator=generator).to(rounded).to(out))
    return [out, mean, var, *(leaf.grad for leaf in leaves)]


def check_norm(x: Tensor, tolerance: float = 1e-4, **options: Any) -> None:
    found = norm_outcome(partial(in_numba, our_block), x, **options)
    expected = norm_outcome(stock_block, x, exact=True, **options)
    assert_close(found, expected, x.dtype, tolerance)
    require(found[0].dtype == found[3].dtype == x.dtype, "the dtype differs from the input's")
    require(found[0].is_contiguous() == expected[0].is_contiguous(), _LAYOUT)


def check_activation(x: Tensor, activation: str, adds: bool = False, training: bool = True) -> None:
    """Batch norm with any activation. The residual is made from `x`, which gets its gradient."""

    def block(op: Any, x: Tensor, *vectors: Any, momentum: float) -> Any:
        residual = x.flip(0) / 2 if adds else None
        norm = norm_op.Norm(*vectors)._replace(training=training, momentum=momentum)
        return op(x, norm, activation, None, residual)

    found = norm_outcome(partial(block, norm_op.with_kernels), x)
    assert_close(found, norm_outcome(partial(block, norm_op.with_torch), x, exact=True), x.dtype)


def check_crop(
    shape: Sequence[int],
    size: tuple[int, int],
    layout: str,
    packed_out: bool,
    source: torch.dtype,
    target: torch.dtype,
    reach: int = 6,
    device: Any = "cpu",
    seed: int = 0,
) -> None:
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, shape, generator=generator).to(source)
    images = images.to(memory_format=LAST) if layout == "last" else images
    top, left = torch.randint(-reach, reach + 1, (2, shape[0]), generator=generator)
    flip = torch.rand(shape[0], generator=generator) < 0.5
    mean, std = torch.rand(2, shape[1], generator=generator) * 99 + 1
    options = {"channels_last": packed_out, "dtype": target}
    arguments = images.to(device), size, top, left, flip, mean, std
    found = in_numba(kernels.crop_flip_normalize, *arguments, **options)
    wanted = LAST if packed_out else torch.contiguous_format
    require(found.is_contiguous(memory_format=wanted), _LAYOUT)
    for n, image in enumerate(F.pad(images.float(), [40] * 4)):
        crop = image[:, 40 + top[n] :, 40 + left[n] :][:, : size[0], : size[1]]
        expected = ((crop.flip(2) if flip[n] else crop) - mean[:, None, None]) / std[:, None, None]
        require(torch.equal(found[n].cpu(), expected.to(target)), "a pixel differs from torch's")
