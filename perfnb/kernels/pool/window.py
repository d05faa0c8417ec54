"""The geometry of a pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from perfnb.kernels.layouts import is_packed


class Pooling(NamedTuple):
    """The arguments of `torch.nn.functional.max_pool2d`, as the user gave them."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False


def _pair(value: Any) -> list[int] | None:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 2) or not all(type(v) is int for v in values):
        return None
    return [values[0], values[-1]]


def window_for(pooling: Pooling, shape: Sequence[int]) -> list[int] | None:
    """Return kernel, stride, padding, dilation and output size, first for height, then width.

    Returns None for cases left to torch: invalid arguments, and a window that holds only padding.
    """
    stride = pooling.kernel_size if pooling.stride in (None, (), []) else pooling.stride
    pairs = [_pair(v) for v in (pooling.kernel_size, stride, pooling.padding, pooling.dilation)]
    window = []
    for axis in range(2):
        values = [pair[axis] for pair in pairs if pair is not None]
        if len(values) < 4:
            return None
        (k, s, p, d), size = values, shape[axis - 2]
        if min(k, s, d) < 1 or not 0 <= p <= k // 2 or (p and d > size):
            return None
        out = (size + 2 * p - d * (k - 1) - 1 + (s - 1 if pooling.ceil_mode else 0)) // s + 1
        if pooling.ceil_mode and (out - 1) * s >= size + p:  # it would start in the padding
            out -= 1
        if out < 1:
            return None
        window += [k, s, p, d, out]
    return window


def pooled_shape(shape: Sequence[int], window: Sequence[int]) -> tuple[int, int, int, int]:
    return shape[0], shape[1], window[4], window[9]


def is_plain_2x2(shape: Sequence[int], window: Sequence[int]) -> bool:
    return list(window) == [2, 2, 0, 1, shape[2] // 2, 2, 2, 0, 1, shape[3] // 2]


def taps(window: Sequence[int]) -> tuple[int, ...]:
    """The window without its output sizes: the part that is the same for every input."""
    return (*window[:4], *window[5:9])


def hashable(arguments: Any) -> Pooling:
    return Pooling._make(tuple(v) if isinstance(v, list | tuple) else v for v in arguments)


def geometry(x: Tensor, window: Sequence[int]) -> tuple[int, ...]:
    """Return height, width, depth and the window. Depth is 1 in NCHW, and C in channels-last."""
    return (x.shape[2], x.shape[3], x.shape[1] if is_packed(x) else 1, *window)
