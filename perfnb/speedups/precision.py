"""Compute the forward pass in a 16-bit type, under autocast."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target


class Precision(Speedup):
    name, title, effect = "precision", "bfloat16", Effect.PRECISION

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        return ["bfloat16"]

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        return target.setting("autocast", getattr(torch, value))

    def snippet(self, target: Target, value: Any) -> str:
        return (
            f"mixed_precision = torch.autocast({target.device.type!r}, torch.{value})\n"
            "# In the loop, compute the output and the loss under `with mixed_precision:`."
        )

    def caveat(self, target: Target) -> str:
        return "changes the numbers"
