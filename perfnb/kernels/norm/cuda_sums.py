"""Sums across the threads and blocks of batch norm's CUDA kernels.

There are no atomics, so every sum has a fixed order. A partial result is (count, mean, sum of
squared deviations), which merges without cancellation in float32. For gradients it is two sums.
"""

from __future__ import annotations

from typing import Any

from perfnb.kernels import gpu
from perfnb.kernels.gpu import MAX_THREADS, ZERO, cuda
from perfnb.kernels.norm.quads import part_of

SHARED = 3 * MAX_THREADS
"""The floats of shared memory that a kernel needs for these functions."""


@gpu.device_function
def _merged(n: Any, a: Any, b: Any, m: Any, c: Any, d: Any, as_moments: bool) -> Any:
    if not as_moments:
        return n, a + c, b + d
    if m == ZERO:
        return n, a, b
    delta, share = c - a, m / (n + m)
    return n + m, a + delta * share, b + d + n * share * delta * delta


@gpu.device_function
def _reduce_block(shared: Any, n: Any, a: Any, b: Any, tile: int, as_moments: bool) -> Any:
    """Merge the results of threads a multiple of `tile` apart. The first `tile` get the totals."""
    t, gap = cuda.threadIdx.x, cuda.blockDim.x >> 1
    while gap >= tile:
        if gap <= t < 2 * gap:
            shared[t], shared[MAX_THREADS + t], shared[2 * MAX_THREADS + t] = n, a, b
        cuda.syncthreads()
        if t < gap:
            o = t + gap
            m, c, d = shared[o], shared[MAX_THREADS + o], shared[2 * MAX_THREADS + o]
            n, a, b = _merged(n, a, b, m, c, d, as_moments)
        gap >>= 1
    return n, a, b


@gpu.device_function
def write_slice(shared: Any, n: Any, a: Any, b: Any, plan: Any, moments: bool, parts: Any) -> None:
    """Reduce over the block, and write three numbers for each channel of its tile."""
    n, a, b = _reduce_block(shared, n, a, b, plan[4], moments)
    at = part_of(plan, cuda.blockIdx.x, cuda.threadIdx.x)
    if at >= 0:
        parts[3 * at], parts[3 * at + 1], parts[3 * at + 2] = n, a, b


@gpu.device_function
def reduce_slices(shared: Any, parts: Any, slices: int, as_moments: bool) -> Any:
    """Merge the slices of this block's channel. The first thread gets the totals."""
    n = a = b = ZERO
    piece = cuda.threadIdx.x
    while piece < slices:
        at = 3 * (cuda.blockIdx.x * slices + piece)
        n, a, b = _merged(n, a, b, parts[at], parts[at + 1], parts[at + 2], as_moments)
        piece += cuda.blockDim.x
    return _reduce_block(shared, n, a, b, 1, as_moments)


@gpu.device_function
def write_moments(shared: Any, sums: Any, plan: Any, parts: Any) -> None:
    n, pivot, total, square = sums
    shift = total / n if n > ZERO else ZERO
    mean = pivot + shift if n > ZERO else ZERO
    write_slice(shared, n, mean, square - total * shift, plan, True, parts)
