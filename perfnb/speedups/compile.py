"""Run the model under `torch.compile`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import ModelAdapter, Target


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(m, "_orig_mod") or "_compiled_call_impl" in vars(m) for m in model.modules())


class Compile(Speedup):
    name, title, effect = "compile", "torch.compile", Effect.COMPILE
    displaces = ("kernels",)

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        return "the model is compiled already" if any(map(is_compiled, target.models)) else [True]

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        import torch._dynamo  # which takes seconds

        target.note("compile", "The first step includes the time that torch.compile takes.")
        adapter = ModelAdapter("compile", lambda m: m if is_compiled(m) else torch.compile(m))
        # What does not compile must not break the user's loop; torch then warns and runs it as is.
        tolerant = torch._dynamo.config.patch(suppress_errors=True)
        with (
            target.setting("model_adapter", adapter),
            tolerant if target.own_loop else nullcontext(),
        ):
            yield

    def snippet(self, target: Target, value: Any) -> str:
        return target.for_each("model", "{model}.compile()  # the first steps will be slow")

    def caveat(self, target: Target) -> str:
        return "costs start-up time, and draws other dropout masks"
