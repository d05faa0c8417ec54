"""What a GPU can do, and what the speed-ups that need CUDA have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from perfnb.speedups.base import Profile, Speedup
from perfnb.speedups.target import Target

NEEDS_CUDA = "the model is not on a CUDA GPU"
_HOST_SECONDS_A_LAYER = 1e-4
"""Roughly what the host spends on launching one layer's forward and backward kernels."""


class CudaSpeedup(Speedup):
    """It is left out, with the reason, once a model turns out to be on a device that it misfits."""

    def why_not_on(self, device: torch.device) -> str | None:
        return None if device.type == "cuda" else NEEDS_CUDA

    @abstractmethod
    def switched_on(self, target: Target) -> AbstractContextManager[None]:
        """Like `apply`. It must be harmless on any device, since the model may come later."""

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        return self._checking_devices(target)

    @contextmanager
    def _checking_devices(self, target: Target) -> Iterator[None]:
        def check(model: nn.Module, _: Any) -> None:
            if why := self.why_not_on(device_of(model)):
                target.leave_out(self.name, why)

        with target.watching(check), self.switched_on(target):
            yield


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def has_native_bfloat16(device: torch.device) -> bool:
    """`torch.cuda.is_bf16_supported()` also says yes on a T4 or V100, which only emulate it."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return False
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_tf32(device: torch.device) -> bool:
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.startswith(("gfx94", "gfx95"))
    return torch.cuda.get_device_capability(device) >= (8, 0)


def is_launch_bound(target: Target, profile: Profile) -> bool:
    """Whether the passes probably take no longer than launching their kernels does."""
    if any(finding.kind == "launch" for finding in profile.findings):
        return True
    layers = sum(next(m.children(), None) is None for net in target.models for m in net.modules())
    return profile.step * _passes(profile) < layers * _HOST_SECONDS_A_LAYER


def step_gain(profile: Profile, factor: float) -> float:
    """The step's speed-up if its forward and backward passes became `factor` times faster."""
    return 1 / (1 - _passes(profile) * (1 - 1 / factor))


def _passes(profile: Profile) -> float:
    return profile.shares.get("forward", 0) + profile.shares.get("backward", 0)
