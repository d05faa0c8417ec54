"""Run the model under `torch.compile`, with or without CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from perfnb.speedups import cuda_graphs, gpu
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import ModelAdapter, Target

GRAPHS = "cuda-graphs"
_GRAPHS_ADVICE = """
# Each call overwrites the last one's outputs, so .clone() any that you keep. To accumulate
# gradients, run one step first, and then clear them with zero_grad(set_to_none=False)."""


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(m, "_orig_mod") or "_compiled_call_impl" in vars(m) for m in model.modules())


class Compile(Speedup):
    name, title, effect, finding = "compile", "torch.compile", Effect.COMPILE, "launch"
    displaces = ("kernels",)

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if any(map(is_compiled, target.models)):
            return "the model is compiled already"
        requested = profile.requested.get(self.name)
        if target.device.type != "cuda":
            return gpu.NEEDS_CUDA if requested == GRAPHS else [True]
        if requested:
            return [requested]
        if profile.shapes_vary:  # each shape would need a graph, and memory, of its own
            return [True]
        return [GRAPHS, True] if gpu.is_launch_bound(target, profile) else [True, GRAPHS]

    def potential(self, target: Target, profile: Profile) -> float:
        if target.device.type != "cuda":
            return 1.0
        replays = gpu.is_launch_bound(target, profile) and not profile.shapes_vary
        return gpu.step_gain(profile, 2 if replays else 1.3)

    def label(self, value: Any) -> str:
        return "CUDA graphs" if value == GRAPHS else self.title

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        import torch._dynamo  # which takes seconds

        target.note("compile", "The first step includes the time that torch.compile takes.")

        def adapt(model: nn.Module) -> Any:
            if is_compiled(model):
                return model
            return cuda_graphs.graphed(model, target) if value == GRAPHS else torch.compile(model)

        with ExitStack() as stack:
            stack.callback(cuda_graphs.keep_gradients)
            adapter = ModelAdapter(f"compile={value}", adapt)
            stack.enter_context(target.setting("model_adapter", adapter))
            if target.own_loop:  # torch then warns of what does not compile, and runs it as it is
                stack.enter_context(torch._dynamo.config.patch(suppress_errors=True))
            yield

    def snippet(self, target: Target, value: Any) -> str:
        mode, advice = ('mode="reduce-overhead"', _GRAPHS_ADVICE) if value == GRAPHS else ("", "")
        code = f"{{model}}.compile({mode})  # the first steps will be slow"
        return target.for_each("model", code) + advice

    def caveat(self, target: Target) -> str:
        return "costs start-up time, and draws other dropout masks"
