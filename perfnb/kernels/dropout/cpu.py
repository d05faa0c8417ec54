"""Draws torch's dropout masks from its own generator, a Mersenne Twister, many words at a time.

torch keeps an element if u < 1 - p. It makes u from 53 bits of two words: the lowest 21 of the
first, and all of the second. So the second word matters only once in two million elements.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numba import uint32, uint64
from torch import Tensor

from perfnb.kernels.jit import ZERO, Array, helper, jit
from perfnb.kernels.tasks import Pointer, launch, task_count

_WORDS, _LAG = 624, 227
_BATCH = 6 * _WORDS
"""Words made at a time. They stay in the L1 cache."""
_LEFT, _NEXT, _STATE = 2, 4, 6
"""Where `torch.get_rng_state()` keeps these, as indices of 32-bit words."""


@helper(inline=True)
def _tempered(y: Any) -> Any:
    y = uint32(y ^ (y >> uint32(11)))
    y = uint32(y ^ uint32(uint32(y << uint32(7)) & uint32(0x9D2C5680)))
    y = uint32(y ^ uint32(uint32(y << uint32(15)) & uint32(0xEFC60000)))
    return uint32(y ^ (y >> uint32(18)))


@helper(inline=True)
def _continue(words: Array, count: int) -> None:
    """Append `count` words to the 624 at the start."""
    for i in range(uint64(count)):
        low = words[i + uint64(1)]
        y = uint32((words[i] & uint32(0x80000000)) | (low & uint32(0x7FFFFFFF)))
        odd = uint32(0x9908B0DF) if low & uint32(1) else uint32(0)
        words[i + uint64(_WORDS)] = words[i + uint64(_WORDS - _LAG)] ^ (y >> uint32(1)) ^ odd


@jit()
def _draw(task: int, tasks: int, words: Array, place: Array, threshold: int, mask: Array) -> None:
    """`words` starts with the generator's state, of which `place[0]` words have been used."""
    high, done, used = np.int32(threshold >> 32), 0, place[0]
    while done < mask.size:
        count = min(mask.size - done, (_WORDS + _BATCH - used) // 2)
        made = (used + 2 * count - 1) // _WORDS * _WORDS
        _continue(words, made)
        at, to, ties = uint64(used), uint64(done), np.int32(0)
        for i in range(uint64(count)):
            first = np.int32(_tempered(words[at + uint64(2) * i]) & uint32(0x1FFFFF))
            mask[to + i] = first < high
            ties = np.int32(ties | np.int32(first == high))
        for j in range(count if ties else 0):
            upper = np.int64(_tempered(words[used + 2 * j]) & uint32(0x1FFFFF))
            mask[done + j] = (upper << 32) + np.int64(
                _tempered(words[used + 2 * j + 1])
            ) < threshold
        for i in range(uint64(_WORDS)):
            words[i] = words[uint64(made) + i]
        done, used = done + count, used + 2 * count - made
    place[0] = used


def draw(count: int, keep: float, generator: torch.Generator) -> Tensor:
    """Return what `bernoulli_(keep)` would, as bytes, and advance `generator` as it would.

    Sixteen spare bytes follow, so that kernels can read whole vectors.
    """
    state = generator.get_state()
    fields, words = state.numpy().view(np.uint32), np.empty(_WORDS + _BATCH, np.uint32)
    stored = fields[_STATE : _STATE + 2 * _WORDS : 2]
    words[:_WORDS], place = stored, np.array([_WORDS + 1 - int(fields[_LEFT])], np.int64)
    mask = torch.empty(count + 16, dtype=torch.bool, device="cpu")[:count]
    launch(_draw, 1, 0, words, place, math.ceil(keep * 2**53), mask)
    stored[:], fields[_LEFT], fields[_NEXT] = words[:_WORDS], _WORDS + 1 - place[0], place[0]
    generator.set_state(state)
    return mask


@jit(exact=True)
def _apply(task: int, tasks: int, x: Pointer, mask: Array, scale: Array, out: Pointer) -> None:
    """It multiplies by zero as torch does, which keeps a NaN."""
    kept = scale[0]
    for i in range(uint64(task * mask.size // tasks), uint64((task + 1) * mask.size // tasks)):
        out[i] = x[i] * (kept if mask[i] else ZERO)


def scale_for(keep: float) -> Array:
    return np.ones(1, np.float32) / np.float32(keep)


def apply(x: Tensor, mask: Tensor, keep: float) -> Tensor:
    """`x` must be dense, and `mask` in the order of its memory."""
    out = torch.empty_like(x)
    launch(_apply, task_count(x.numel() >> 15), x.numel(), x, mask, scale_for(keep), out)
    return out
