"""Let float32 matrix products run on Tensor Cores, with inputs rounded to a 10-bit mantissa."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from perfnb.speedups import gpu
from perfnb.speedups.base import Effect, Profile
from perfnb.speedups.target import Target


class Tf32(gpu.CudaSpeedup):
    name, title, effect = "tf32", "TF32", Effect.PRECISION

    def why_not_on(self, device: torch.device) -> str | None:
        if why := super().why_not_on(device):
            return why
        return None if gpu.has_tf32(device) else "this GPU has no TF32, which came with Ampere"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if why := self.why_not_on(target.device):
            return why
        if _is_on():
            return "it is on already"
        return "the model computes in 16 bits" if profile.is_16_bit else [True]

    def potential(self, target: Target, profile: Profile) -> float:
        """Convolutions gain nothing, since cuDNN uses TF32 by default."""
        modules = (module for model in target.models for module in model.modules())
        convolves = any(isinstance(module, nn.modules.conv._ConvNd) for module in modules)
        is_idle = convolves or gpu.is_launch_bound(target, profile)
        return 1.0 if is_idle else gpu.step_gain(profile, 1.8)

    @contextmanager
    def switched_on(self, target: Target) -> Iterator[None]:
        if _is_on():
            yield
            return
        matmul, before = torch.backends.cuda.matmul, _new_flags()
        # The old flag sets the new one too. After the new one alone, reading the old one raises,
        # and so does `torch.get_float32_matmul_precision()`, which other libraries call.
        matmul.allow_tf32 = True
        ours = _new_flags()
        try:
            yield
        finally:
            if _new_flags() == ours:  # or the user has since made a choice of their own
                matmul.allow_tf32 = False
                if before:
                    own, inherited, _ = before
                    matmul.fp32_precision = "none" if own == inherited else own

    def snippet(self, target: Target, value: Any) -> str:
        return "torch.backends.cuda.matmul.allow_tf32 = True"

    def caveat(self, target: Target) -> str:
        return "rounds the inputs of matrix products to about three digits"


def _new_flags() -> tuple[str, ...]:
    """`fp32_precision` for CUDA's matmul, all CUDA and the CPU's matmul, if torch has it."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return ()
    owners = backends.cuda.matmul, backends.cudnn, backends.mkldnn.matmul
    return tuple(owner.fp32_precision for owner in owners)


def _is_on() -> bool:
    flags = _new_flags()
    return flags[0] == "tf32" if flags else torch.backends.cuda.matmul.allow_tf32
