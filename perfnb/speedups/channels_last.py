"""Keep 4-D weights channels-last. Convolutions follow their weights' layout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from perfnb.fusion import rules
from perfnb.fusion.planning import accelerated
from perfnb.fusion.region import LAYOUT_ONLY
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import ModelAdapter, Target

_CODE = """
for weight, state in {optimizer}.state.items():  # a fused optimizer needs its state laid out alike
    for key, value in state.items():
        if weight.ndim == 4 and getattr(value, "shape", None) == weight.shape:
            state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
"""


class ChannelsLast(Speedup):
    name, title, effect = "channels_last", "channels-last", Effect.ROUNDING

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if target.own_loop and (
            target.device.type != "cuda"
            or rules.for_cuda_layout(target.device, profile.is_16_bit, profile.pixels).use
        ):
            return "in your own loop, the kernels use it wherever that is safe"
        if target.own_loop and profile.options.get("compile"):
            return "torch.compile chooses the layout"
        ranks = {tensor.ndim for tensor in _tensors(target)}
        if 5 in ranks:
            return "the model has 3-D convolutions"
        return [True] if 4 in ranks else "there is no 2-D convolution"

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        if not target.own_loop:
            return self._on_weights(target)
        # Channels-last weights would break the user's `.view()` calls and safetensors checkpoints.
        # So only the activations are converted, inside the regions that can be traced.
        if "compile" in target.asked:
            target.leave_out(self.name, "torch.compile chooses the layout itself")

        def adapt(model: nn.Module) -> nn.Module:
            return accelerated(model, LAYOUT_ONLY, is_weak=True)[0]

        return target.setting("model_adapter", ModelAdapter(self.name, adapt))

    @contextmanager
    def _on_weights(self, target: Target) -> Iterator[None]:
        """Afterwards the values go back into their original memory, which others may share."""
        originals = [(tensor, tensor.data) for tensor in _tensors(target) if tensor.ndim == 4]

        def lay_out(tensor: Tensor, data: Tensor) -> None:
            tensor.data = data.copy_(tensor.data)
            if tensor.grad is not None:
                tensor.grad = torch.empty_like(data).copy_(tensor.grad)
            for optimizer in target.optimizers:
                state = optimizer.state.get(tensor, {}).items()
                for key, old in [(k, v) for k, v in state if getattr(v, "shape", 0) == data.shape]:
                    optimizer.state[tensor][key] = torch.empty_like(data, dtype=old.dtype).copy_(
                        old
                    )

        try:
            for tensor, data in originals:
                lay_out(tensor, torch.empty_like(data, memory_format=torch.channels_last))
            yield
        finally:
            for tensor, data in originals:
                lay_out(tensor, data)

    def snippet(self, target: Target, value: Any) -> str:
        models = target.for_each("model", "{model}.to(memory_format=torch.channels_last)")
        if target.own_loop:
            models = f"# Change any .view() of a convolution's output to .reshape().\n{models}"
        return f"{models}\n{target.for_each('optimizer', _CODE)}"

    def caveat(self, target: Target) -> str:
        is_dropout = (isinstance(m, nn.Dropout) for model in target.models for m in model.modules())
        return "may draw other masks for dropout on a convolution's output" * any(is_dropout)


def _tensors(target: Target) -> list[Tensor]:
    found = {id(t): t for m in target.models for t in (*m.parameters(), *m.buffers())}
    return [tensor for tensor in found.values() if not nn.parameter.is_lazy(tensor)]
