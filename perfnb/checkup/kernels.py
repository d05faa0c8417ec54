"""Each kernel against torch. A check compiles as few variants as it can."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from perfnb.fusion import agreement
from perfnb.kernels import backends
from perfnb.kernels.checks import (
    RESNET_POOL,
    check_activation,
    check_crop,
    check_norm,
    check_pool,
    values,
)
from perfnb.kernels.conv.op import METHODS
from perfnb.records.checkup import Check, Skip, require

_SHAPE = (2, 40, 29, 31)
"""Odd sizes, large enough to run on threads."""


def checks(device: torch.device) -> dict[str, Check]:
    found: dict[str, Check] = {
        "crop, flip and normalise": partial(_crop, device),
        "max pool": partial(_pool, device),
    }
    if device.type == "cpu":
        for method in METHODS:
            found[f"{method} convolution"] = partial(_agrees, agreement.convolution, method)
        found["a wide linear layer"] = partial(_agrees, agreement.linear)
        found |= {"dropout and attention": _dropout_and_attention, "image resize": _resize}
    found["batch norm"] = partial(_norm, device, relu=False)
    found["batch norm, ReLU and 2×2 pool"] = partial(_norm, device, pooling={"kernel_size": 2})
    found["batch norm, ReLU and 3×3 pool"] = partial(_norm, device, pooling=RESNET_POOL)
    found["batch norm with SiLU, or a residual"] = partial(_activations, device)
    return {f"{device.type}: kernel for {name}": check for name, check in found.items()}


def _need_kernels(device: torch.device) -> None:
    if why := backends.refusal(torch.ones(1, device=device)):
        raise Skip(why)


def _norm(device: torch.device, **options: Any) -> None:
    _need_kernels(device)
    for layout in ("nchw", "last"):
        # Whole numbers tie exactly, so rounding cannot change which one a pool picks.
        check_norm(values(_SHAPE, layout, kind="ties", device=device), training=True, **options)


def _activations(device: torch.device) -> None:
    _need_kernels(device)
    x = values(_SHAPE, "last", device=device)
    check_activation(x, "silu")
    check_activation(x, "identity", adds=True)


def _pool(device: torch.device) -> None:
    _need_kernels(device)
    for layout in ("nchw", "last"):
        check_pool(values(_SHAPE, layout, kind="special", device=device), **RESNET_POOL)


def _crop(device: torch.device) -> None:
    _need_kernels(device)
    for layout, packed_out in (("nchw", False), ("last", True)):
        shape = (32, 3, 33, 35)
        check_crop(shape, (29, 31), layout, packed_out, torch.uint8, torch.float32, device=device)


def _agrees(check: Any, *args: Any) -> None:
    require(check(*args), "it differs from torch's in float64")


def _dropout_and_attention() -> None:
    if not agreement.dropout():
        raise Skip("this build of torch draws other masks, so both are left to it")
    _agrees(agreement.attention)


def _resize() -> None:
    from perfnb.kernels.resize import cpu  # which imports Numba

    pixels = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)
    found, as_is = np.empty((3, 19, 19), np.float32), np.array([0, 0, 0, 1, 1, 1], np.float32)
    cpu.compiled()(pixels, 0.0, 0.0, 70.0, 45.0, False, as_is, found)
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    expected = F.interpolate(planes, 19, mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=0.01)
