"""Combines the losses of a step that had several backward passes."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

Divisor = tuple[float, Tensor] | None
"""What a loss was last divided by: the number, or NaN if it is on a device, and its tensor."""

_MAX_TERMS = 4


def divisor_of(node: Any, depth: int = 0) -> Divisor:
    """Read the divisor from the loss's autograd node. Call this before the backward pass."""
    kind = type(node).__name__
    if kind == "AddBackward0" and depth < _MAX_TERMS:  # as in a / n + b / n
        first, second = (divisor_of(term, depth + 1) for term, _ in node.next_functions)
        return first if first and second and first[0] == second[0] else None
    if kind not in ("DivBackward0", "MulBackward0"):
        return None
    # Unpacking what a checkpoint has saved would run its block again.
    if getattr(node._raw_saved_other, "unpack_hook", True) is not None:
        return None
    try:
        other = node._saved_other
    except RuntimeError:  # freed, or changed in place, which the backward pass will say itself
        return None
    if other is None or other.requires_grad or other.numel() != 1 or other.is_complex():
        return None
    number = float(other) if other.is_cpu else math.nan
    return (number if kind == "DivBackward0" else 1 / number if number else math.nan), other


def combined(losses: list[tuple[Any, Divisor]], most: int, on_one_batch: bool) -> float:
    """Sum or average the losses. `most` is a full step's count; an epoch's last may have fewer."""
    total, count = sum(float(value) for value, _ in losses), len(losses)
    divisors = [divisor for _, divisor in losses if divisor is not None]
    if len(divisors) == count:
        for parts in (count, most):
            if all(math.isclose(number, parts, rel_tol=1e-4) for number, _ in divisors):
                return total * parts / count
        if all(tensor is divisors[0][1] for _, tensor in divisors):  # such as a token count
            return total
    return total if on_one_batch else total / count
