"""Have cuDNN time its convolution algorithms on each new shape, and keep the fastest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from perfnb.data.trees import leaves
from perfnb.speedups.base import Effect, Profile
from perfnb.speedups.gpu import CudaSpeedup
from perfnb.speedups.target import Target

_MOST_SHAPES = 8
"""For each model. Training and validation each have a short last batch, so a few are normal."""
_VARYING = "the input's shape varies, and each new shape would be timed"


class CudnnBenchmark(CudaSpeedup):
    name, title, effect = "cudnn_benchmark", "cudnn.benchmark", Effect.ROUNDING
    blind_spot = (
        "torch keeps its first algorithm for a shape that has run, so it may gain more when it is "
        "on from the start of a fresh process"
    )

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        modules = (module for model in target.models for module in model.modules())
        if why := self.why_not_on(target.device):
            return why
        if not any(isinstance(module, nn.modules.conv._ConvNd) for module in modules):
            return "there is no convolution"
        if cudnn.benchmark and not profile.options.get(self.name):
            return "it is on already"
        return _why_not() or (_VARYING if profile.shapes_vary else [True])

    @contextmanager
    def switched_on(self, target: Target) -> Iterator[None]:
        if cudnn.benchmark:
            yield
            return
        shapes: dict[int, set[Any]] = {}

        def check(model: nn.Module, inputs: Any) -> None:
            """The user's code may ask for determinism after the block has begun."""
            if cudnn.benchmark:
                seen = shapes.setdefault(id(model), set())
                seen.add(tuple(leaf.shape for leaf in leaves(inputs) if _is_convolvable(leaf)))
                if why := _why_not() or (len(seen) > _MOST_SHAPES and _VARYING):
                    cudnn.benchmark = False
                    target.leave_out(self.name, why)

        try:
            cudnn.benchmark = True
            with target.watching(check):
                yield
        finally:
            cudnn.benchmark = False

    def snippet(self, target: Target, value: Any) -> str:
        return "torch.backends.cudnn.benchmark = True"

    def caveat(self, target: Target) -> str:
        return "lets timings choose the algorithms, so runs with one seed may round differently"


def _is_convolvable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not leaf.is_nested and leaf.ndim > 1


def _why_not() -> str | None:
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return "you asked torch for deterministic algorithms"
    return None if cudnn.enabled else "cuDNN is turned off"
