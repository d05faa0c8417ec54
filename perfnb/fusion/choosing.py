"""Decides for one call whether a kernel runs, and records the choice and its reason in the run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from perfnb.fusion import rules
from perfnb.fusion.background import Check, compiler
from perfnb.fusion.rules import Choice
from perfnb.kernels import usage

COMPILING = Choice(False, "its kernel was still compiling, in another process")
DISAGREED = Choice(False, "the kernel disagreed with torch")

verdicts: dict[Check, bool] = {}
_reasons_to_wait: list[str] = []


def decide(
    name: str,
    x: Tensor,
    refusal: str | None,
    forced: bool,
    rule: Callable[[], Choice],
    check: Callable[[], Check],
    always_checked: bool = False,
) -> bool:
    choice = Choice(False, refusal) if refusal else rules.FORCED if forced else rule()
    if choice.use and (always_checked or not forced):
        agrees = verdict(check(), "kernels=True" if forced else None)
        choice = COMPILING if agrees is None else choice if agrees else DISAGREED
    usage.count(name, x, "numba" if choice.use else "torch", choice.why)
    return choice.use


@contextmanager
def waiting_for_kernels(why: str = "it is a trial, which has to time them") -> Iterator[None]:
    """In the block, a kernel that must be compiled holds up training, and is used at once."""
    _reasons_to_wait.append(why)
    try:
        yield
    finally:
        _reasons_to_wait.remove(why)


def saves_through_hooks() -> bool:
    """Whether activation checkpointing or offloading is on. torch has no public query."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _reason_to_wait() -> str | None:
    # Unless it is given a seed, torch takes 64 random bits.
    seed = torch.initial_seed()
    if min(seed, 2**64 - seed) < 2**53 or torch.are_deterministic_algorithms_enabled():
        return "it is seeded, and changing kernels in mid-run would make it unrepeatable"
    if saves_through_hooks():
        return "activation checkpointing must repeat the same ops"
    return next(iter(_reasons_to_wait), None)


def verdict(check: Check, why_wait: str | None = None) -> bool | None:
    """Whether the kernel agrees with torch, or None while it is being compiled."""
    if check in verdicts:
        return verdicts[check]
    function: Any = check[0]
    why_wait = why_wait or _reason_to_wait()
    if not why_wait and compiler.is_working_on(check):
        return None
    try:
        with usage.without_compiling():
            verdicts[check] = function(*check[1:])
    except usage.NotCompiled:
        if not why_wait and compiler.accepts(check):
            note = "Some were compiled in another process, while torch's ops ran in their place."
            with usage.setting_up("", note):
                return None
        why_wait = why_wait or "another process could not cache them"
        with usage.setting_up("Compiling kernels", f"The run waited for them, since {why_wait}."):
            verdicts[check] = function(*check[1:])
    return verdicts[check]
