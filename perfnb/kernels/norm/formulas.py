"""Batch norm and its activation for one element. Plain Python, which both Numba targets compile.

To add an activation, give it a code, a row in `ACTIVATIONS`, and a case in `activated` and in
`passed`. Every kernel takes the code as an argument. A fused pool picks its winners before the
activation, so an activation that ever falls (SiLU, Hardswish) must not be fused with a pool.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

IDENTITY, RELU = 0, 1
SPREAD_ONLY = -1
"""In place of an activation: pass none of the incoming gradient, which a pool will scatter."""

_ZERO: Any = np.float32(0)


class Activation(NamedTuple):
    code: int
    with_torch: Callable[[Tensor], Tensor]
    """It may change its argument."""


ACTIVATIONS = {
    "identity": Activation(IDENTITY, lambda out: out),
    "relu": Activation(RELU, torch.relu_),
}


def activated(value: Any, mean: Any, scale: Any, bias: Any, activation: int) -> Any:
    """The output, where `scale` is weight / deviation."""
    y = (value - mean) * scale + bias
    return _ZERO if (activation == RELU) & (y <= _ZERO) else y


def passed(grad: Any, value: Any, mean: Any, scale: Any, bias: Any, activation: int) -> Any:
    """The gradient in front of the activation. It computes `y` exactly as `activated` does."""
    y = (value - mean) * scale + bias
    return _ZERO if (activation == SPREAD_ONLY) | ((activation == RELU) & (y <= _ZERO)) else grad


def spread(value: Any, mean: Any, offset: Any, slope: Any) -> Any:
    """The gradient that reaches a value through the batch's statistics; none in eval mode."""
    return offset + (_ZERO if slope == _ZERO else slope * (value - mean))
