"""Batch norm and its activation for one element. Plain Python, which both Numba targets compile.

To add an activation, give it a code, a row in `ACTIVATIONS`, and a case in `activated` and in
`passed`. Every kernel takes the code as an argument. A fused pool picks its winners before the
activation, so an activation that ever falls (SiLU, Hardswish) must not be fused with a pool.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IDENTITY, RELU, RELU6, SILU, HARDSWISH = range(5)
SPREAD_ONLY = -1
"""In place of an activation: pass none of the incoming gradient, which a pool will scatter."""

_ZERO: Any = np.float32(0)
_ONE, _THREE, _SIX, _HALF, _SIXTH, _THIRD = map(np.float32, (1, 3, 6, 1 / 2, 1 / 6, 1 / 3))


class Activation(NamedTuple):
    code: int
    with_torch: Callable[[Tensor], Tensor]
    """It may change its argument."""


ACTIVATIONS = {
    "identity": Activation(IDENTITY, lambda out: out),
    "relu": Activation(RELU, torch.relu_),
    "relu6": Activation(RELU6, partial(F.relu6, inplace=True)),
    "silu": Activation(SILU, F.silu),
    "hardswish": Activation(HARDSWISH, F.hardswish),
}


def using(exp: Callable[[Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return `activated` and `passed`, with a target's own exponential for numbers up to 0."""

    def activated(value: Any, mean: Any, scale: Any, bias: Any, activation: int) -> Any:
        """The output, where `scale` is weight / deviation."""
        y = (value - mean) * scale + bias
        if activation == SILU:
            e = np.float32(exp(-abs(y)))
            return y * ((e if y < _ZERO else _ONE) / (_ONE + e))
        if activation == HARDSWISH:
            return y * (_ZERO if y <= -_THREE else _ONE if y >= _THREE else (y + _THREE) * _SIXTH)
        y = _SIX if (activation == RELU6) & (y >= _SIX) else y
        return _ZERO if (activation != IDENTITY) & (y <= _ZERO) else y

    def passed(grad: Any, value: Any, mean: Any, scale: Any, bias: Any, activation: int) -> Any:
        """The gradient in front of the activation. It computes `y` exactly as `activated` does."""
        y = (value - mean) * scale + bias
        if activation == SILU:
            e = np.float32(exp(-abs(y)))
            gate = (e if y < _ZERO else _ONE) / (_ONE + e)
            return grad * gate * (_ONE + y * (_ONE - gate))
        if activation == HARDSWISH:
            return _ZERO if y <= -_THREE else grad if y >= _THREE else grad * (y * _THIRD + _HALF)
        is_flat = ((activation > IDENTITY) & (y <= _ZERO)) | ((activation == RELU6) & (y >= _SIX))
        return _ZERO if (activation == SPREAD_ONLY) | is_flat else grad

    return activated, passed


def spread(value: Any, mean: Any, offset: Any, slope: Any) -> Any:
    """The gradient that reaches a value through the batch's statistics; none in eval mode."""
    return offset + (_ZERO if slope == _ZERO else slope * (value - mean))
