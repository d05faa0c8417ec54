"""Loads and stores with float32 in between. Plain Python, which both Numba targets compile.

A bfloat16 is the upper half of a float32, held here in a uint16.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def load(array: Any, at: Any) -> Any:
    return np.uint32(np.uint32(array[at]) << np.uint32(16)).view(np.float32)


def store(array: Any, at: Any, value: Any) -> None:
    """Rounds to the nearest, and ties to even, as torch does."""
    bits = np.float32(value).view(np.uint32)
    half = np.uint32(np.uint32(bits >> np.uint32(16)) & np.uint32(1)) + np.uint32(0x7FFF)
    bits = np.uint32(0x7FC00000) if value != value else np.uint32(bits + np.uint32(half))
    array[at] = np.uint16(bits >> np.uint32(16))


def load_plain(array: Any, at: Any) -> Any:
    return np.float32(array[at])


def store_plain(array: Any, at: Any, value: Any) -> None:
    array[at] = value
