"""Batch norm for one element. Plain Python, which both Numba targets compile.

`terms`, a float32 table with a column per channel, has the rows mean, scale (weight / deviation)
and bias, and for the backward pass also offset and slope.
"""

from __future__ import annotations

from typing import Any

import numpy as np

LINEAR, RELU, SPREAD_ONLY = 0, 1, 2
"""What follows the norm; SPREAD_ONLY leaves the incoming gradient for a pool to scatter."""

_ZERO: Any = np.float32(0)


def activated(value: Any, mean: Any, scale: Any, bias: Any, mode: int) -> Any:
    y = (value - mean) * scale + bias
    return _ZERO if (mode == RELU) & (y <= _ZERO) else y


def passed(grad: Any, value: Any, mean: Any, scale: Any, bias: Any, mode: int) -> Any:
    """The gradient at the ReLU's input. It uses `activated`'s test, so the two always agree."""
    y = (value - mean) * scale + bias
    return _ZERO if (mode == SPREAD_ONLY) | ((mode == RELU) & (y <= _ZERO)) else grad


def spread(value: Any, mean: Any, offset: Any, slope: Any) -> Any:
    """The gradient that reaches a value through the batch's statistics; none in eval mode."""
    return offset + (_ZERO if slope == _ZERO else slope * (value - mean))
