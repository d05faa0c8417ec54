"""The speed-ups that torch and Python offer themselves, each undone when its block ends."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_FROZEN_AT_START = 1000
"""Python 3.12 freezes a few hundred objects of its own."""


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        yield
    finally:
        torch.set_num_threads(before)


def anything_frozen() -> bool:
    return gc.get_freeze_count() >= _FROZEN_AT_START


@contextmanager
def frozen_objects() -> Iterator[None]:
    """The collector skips the objects that exist now."""
    # Thawing is all or nothing, so what the user has frozen keeps everything frozen.
    thaw = not anything_frozen()
    try:
        gc.freeze()
        yield
    finally:
        if thaw:
            gc.unfreeze()


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def why_not_fused(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in _FUSABLE:
        return f"{type(optimizer).__name__} has no fused form; Adam, AdamW and SGD have"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    for parameter in _parameters(optimizer):
        if not parameter.is_floating_point():
            return f"a parameter is {parameter.dtype}"
        if nn.parameter.is_lazy(parameter):
            continue
        # The fused kernels walk plain memory, and would silently pair the wrong elements.
        state = _like(parameter, optimizer).values()
        layouts = {_layout(t) for t in (parameter, torch.empty_like(parameter), *state)}
        if len(layouts) > 1:
            return "a parameter is not laid out in memory like its optimizer state"
    return None


def _layout(tensor: Tensor) -> tuple[int, ...]:
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _like(parameter: Tensor, optimizer: Optimizer) -> dict[str, Tensor]:
    """The optimizer's state that has a value for each element of `parameter`."""
    return {
        name: value
        for name, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and value.shape == parameter.shape
    }


@contextmanager
def fused(optimizer: Optimizer) -> Iterator[None]:
    before = [(group.get("fused"), group.get("foreach")) for group in optimizer.param_groups]

    def switch(flags: list[tuple[bool | None, bool | None]]) -> None:
        for group, (fuse, foreach) in zip(optimizer.param_groups, flags, strict=False):
            group.update(fused=fuse, foreach=foreach)
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                if isinstance(state.get("step"), Tensor):  # a fused step counts on the device
                    on_device = fuse or group.get("capturable")
                    state["step"] = state["step"].to(parameter.device if on_device else "cpu")

    try:
        switch([(True, None)] * len(before))
        yield
    finally:
        switch(before)


@contextmanager
def channels_last(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Convolutions follow their weights' layout. The values go back into the original memory."""
    tensors = (*model.parameters(), *model.buffers())
    originals = [(t, t.data) for t in tensors if not nn.parameter.is_lazy(t) and t.ndim == 4]

    def lay_out(tensor: Tensor, data: Tensor) -> None:
        tensor.data = data.copy_(tensor.data)
        if tensor.grad is not None:
            tensor.grad = torch.empty_like(data).copy_(tensor.grad)
        for name, value in _like(tensor, optimizer).items():
            optimizer.state[tensor][name] = torch.empty_like(data, dtype=value.dtype).copy_(value)

    try:
        for tensor, data in originals:
            lay_out(tensor, torch.empty_like(data, memory_format=torch.channels_last))
        yield
    finally:
        for tensor, data in originals:
            lay_out(tensor, data)
