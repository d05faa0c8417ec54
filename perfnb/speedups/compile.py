"""Run the model under `torch.compile`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target


class Compile(Speedup):
    name, title, effect = "compile", "torch.compile", Effect.COMPILE
    displaces = ("kernels",)

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        return [True]

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        target.note("compile", "The first step includes the time that torch.compile takes.")
        return target.setting("replacements", {id(m): torch.compile(m) for m in target.models})

    def snippet(self, target: Target, value: Any) -> str:
        return target.for_each("model", "{model}.compile()  # the first steps will be slow")

    def caveat(self, target: Target) -> str:
        return "costs start-up time, and draws other dropout masks"
