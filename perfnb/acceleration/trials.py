"""Checks a candidate against torch and times both. A trial sees only copies."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from perfnb.acceleration.choices import Choice

Attempt = Callable[[], Sequence[Tensor]]

REQUIRED_GAIN = 1.05
_DECISIVE_GAIN = 1.5
_ROUNDS = 15
_SECONDS = 1.0


@contextmanager
def apart() -> Iterator[None]:
    """Keeps a trial's graph from the hooks of activation checkpointing or offloading."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, followed by gradients if autograd is on."""
    live = [out for out in outputs if out.requires_grad]
    leaves = [leaf for leaf in inputs if leaf.requires_grad]
    if not live or not leaves:
        return list(outputs)
    # Each output is its own gradient: not constant, in its own layout, and free to make.
    found = torch.autograd.grad(live, leaves, [out.detach() for out in live], allow_unused=True)
    return [*(out.detach() for out in outputs), *(grad for grad in found if grad is not None)]


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor], coarse: bool) -> bool:
    """Equal up to rounding, but for the rare value that rounding takes across a ReLU or a tie."""
    if [t.shape for t in ours] != [t.shape for t in theirs]:
        return False
    tolerance = 0.05 if coarse else 1e-3
    for a, b in zip(ours, theirs, strict=True):
        if a.numel():
            a, b = a.detach().float(), b.detach().float()
            scale = float(b.nan_to_num(0, 0, 0).abs().max())
            close = torch.isclose(a, b, 0, tolerance * scale, equal_nan=True)
            if int((~close).sum()) > a.numel() // 10_000:
                return False
    return True


def race(ours: Attempt, theirs: Attempt, device: torch.device) -> Choice:
    """Both must have run once already. Noise only ever adds time, so the best of each counts."""
    best, deadline = [float("inf")] * 2, time.perf_counter() + _SECONDS
    for turn in range(_ROUNDS):
        for side in (turn % 2, 1 - turn % 2):
            best[side] = min(best[side], _seconds((ours, theirs)[side], device))
        gain = best[1] / best[0]
        if turn >= 2 and (max(gain, 1 / gain) > _DECISIVE_GAIN or time.perf_counter() > deadline):
            break
    return Choice(gain >= REQUIRED_GAIN, f"it ran at {gain:.2f}× torch's speed in a trial")


def _seconds(attempt: Attempt, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = now()
    attempt()
    return now() - began
