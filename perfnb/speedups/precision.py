"""Compute the forward pass in a 16-bit type, under autocast. float16 also scales the loss."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from perfnb.speedups import gpu
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target

_AUTOCAST = """\
mixed_precision = torch.autocast({device!r}, torch.{dtype})
# In the loop, compute the output and the loss under `with mixed_precision:`.
"""
_SCALER = """\
scaler = torch.amp.GradScaler({device!r})
# Then replace loss.backward() and the optimizer's step with these:
#     scaler.scale(loss).backward()
#     scaler.unscale_({optimizer})  # before any gradient clipping
#     scaler.step({optimizer})
#     scaler.update()
"""


class Precision(Speedup):
    name, title, effect, finding = "precision", "mixed precision", Effect.PRECISION, "precision"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        device = target.device
        if profile.has_autocast:
            return "the loop has an autocast of its own"
        if device.type == "cpu" and target.own_loop and not gpu.has_native_bfloat16(device):
            return "this processor only emulates bfloat16"
        if self.row(target) == "float16" or profile.requested.get(self.name) == "float16":
            return _why_not_float16(target) or ["float16"]
        return ["bfloat16"]

    def row(self, target: Target) -> str:
        is_emulated = target.device.type != "cpu" and not gpu.has_native_bfloat16(target.device)
        return "float16" if is_emulated else "bfloat16"

    def label(self, value: Any) -> str:
        return str(value)

    def potential(self, target: Target, profile: Profile) -> float:
        if not gpu.has_tensor_cores(target.device) or gpu.is_launch_bound(target, profile):
            return 1.0
        return gpu.step_gain(profile, 2.5)

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        if value == "float16" and (why := _why_not_float16(target)):
            target.leave_out(self.name, why)
            return nullcontext()
        return target.setting("autocast", getattr(torch, value))

    def snippet(self, target: Target, value: Any) -> str:
        optimizer = next(iter(target.names("optimizer")), "optimizer")
        code = _AUTOCAST + _SCALER * (value == "float16")
        return code.format(device=target.device.type, dtype=value, optimizer=optimizer)

    def caveat(self, target: Target) -> str:
        return "changes the numbers"


def why_no_loss_scaling(model: torch.nn.Module) -> str | None:
    """Why this model's gradients cannot be scaled for float16, if they cannot."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype not in (torch.float32, torch.float64):
            return f"loss scaling needs float32 weights, and one is {parameter.dtype}"
    device = gpu.device_of(model).type
    operator = "aten::_amp_foreach_non_finite_check_and_unscale_"
    if device in ("cpu", "cuda") or (
        device == "mps" and torch._C._dispatch_has_kernel_for_dispatch_key(operator, "MPS")
    ):
        return None
    return f"this version of torch cannot scale the loss on {device}"


def _why_not_float16(target: Target) -> str | None:
    return next(filter(None, map(why_no_loss_scaling, target.models)), None)
