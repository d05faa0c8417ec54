"""Keep 4-D weights channels-last. Convolutions follow their weights' layout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.fused import elementwise_state
from perfnb.speedups.target import Target

_CODE = """
for weight, state in {optimizer}.state.items():  # a fused optimizer needs its state laid out alike
    for key, value in state.items():
        if weight.ndim == 4 and getattr(value, "shape", None) == weight.shape:
            state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
"""


class ChannelsLast(Speedup):
    name, title, effect = "channels_last", "channels-last", Effect.ROUNDING

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        ranks = {tensor.ndim for tensor in _tensors(target)}
        if 5 in ranks:
            return "the model has 3-D convolutions"
        return [True] if 4 in ranks else "there is no 2-D convolution"

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        """Afterwards the values go back into their original memory, which others may share."""
        originals = [(tensor, tensor.data) for tensor in _tensors(target) if tensor.ndim == 4]

        def lay_out(tensor: Tensor, data: Tensor) -> None:
            tensor.data = data.copy_(tensor.data)
            if tensor.grad is not None:
                tensor.grad = torch.empty_like(data).copy_(tensor.grad)
            for optimizer in target.optimizers:
                for key, old in elementwise_state(tensor, optimizer).items():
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
        return f"{models}\n{target.for_each('optimizer', _CODE)}"


def _tensors(target: Target) -> list[Tensor]:
    found = {id(t): t for m in target.models for t in (*m.parameters(), *m.buffers())}
    return [tensor for tensor in found.values() if not nn.parameter.is_lazy(tensor)]
