"""Run the model on perfnb's Numba kernels. `fusion/` finds where they fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from perfnb.data.arrays import ArrayBatches
from perfnb.fusion.planning import accelerated, could_gain
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.gpu import device_of
from perfnb.speedups.target import ModelAdapter, Target


class Kernels(Speedup):
    name = title = "kernels"
    effect = Effect.ROUNDING
    displaces = ("channels_last",)  # they choose the layout of each stretch of convolutions

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        crops = any(batches.inputs.ndim == 4 for batches in _arrays(target))
        if not (crops or any(map(could_gain, target.models))):
            return "the model has nothing that they replace"
        return "torch.compile brings its own" if profile.options.get("compile") else ["auto"]

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        reports: dict[str, None] = {}
        layout = target.model_adapter  # channels-last, in the user's own loop

        def adapt(model: nn.Module) -> nn.Module:
            # On CUDA, "auto" uses no kernel, and would only overrule the layout that was asked for.
            if layout is not None and value == "auto" and device_of(model).type == "cuda":
                return layout.adapt(model)
            faster, report = accelerated(model, forced=value is True)
            if faster is not model or not reports:
                reports[report] = None
                target.note("kernels", " ".join(list(reports)[-3:]))
            return faster

        with ExitStack() as stack:
            adapter = ModelAdapter(f"kernels={value}, {layout and layout.key}", adapt)
            stack.enter_context(target.setting("model_adapter", adapter))
            for batches in _arrays(target):
                stack.callback(setattr, batches, "use_kernel", batches.use_kernel)
                batches.use_kernel = True
            yield

    def snippet(self, target: Target, value: Any) -> str:
        code = f"{{model}} = perfnb.accelerate({{model}}, kernels={value!r})"
        return target.for_each("model", code)


def _arrays(target: Target) -> list[ArrayBatches]:
    return [loader for loader in target.loaders if isinstance(loader, ArrayBatches)]
