"""How the CUDA kernels of batch norm share out a tensor among threads.

A thread stays on one channel, so that it computes that channel's terms once. It takes four elements
at a time, a quad, which keeps four loads in flight and needs a quarter of the index arithmetic.
Under a pool a quad is a 2×2 patch. Where a quad overhangs an edge it repeats one of its addresses:
a repeated store does no harm, and a sum leaves the repeat out.

A block takes a tile of adjacent channels and one slice of their quads. A tile is one channel in
NCHW and up to 32 in channels-last, so in both layouts a warp reads adjacent memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from perfnb.kernels import gpu
from perfnb.kernels.gpu import ONE, ZERO, index, offset, split
from perfnb.kernels.layouts import inner_size, is_packed

_WARP = 32


class Plan(NamedTuple):
    """Kernels receive it as a plain tuple."""

    channels: int
    depth: int
    """The distance between a channel's adjacent elements: 1, or `channels` when they are packed."""
    size: int
    """A channel's elements in one image."""
    quads: int
    """In a channel, over all images."""
    tile: int
    slices: int

    @property
    def blocks(self) -> int:
        return -(-self.channels // self.tile) * self.slices


def _plan(channels: int, depth: int, size: int, quads: int) -> Plan:
    tile = min(1 << (depth - 1).bit_length(), _WARP, gpu.GRID.threads)
    tiles, walkers = -(-channels // tile), gpu.GRID.threads // tile
    slices = max(1, min(gpu.GRID.blocks // tiles, quads // walkers))
    return Plan(channels, depth, size, quads, tile, slices)


def plan_for(x: Tensor) -> Plan:
    """The plan for `quad`. It treats packed channels as one long image."""
    channels, size = x.shape[1], inner_size(x)
    count = x.numel() // channels
    depth, size = (channels, count) if size == 1 else (1, size)
    return _plan(channels, depth, size, count // size * -(-size // 4))


def patch_plan_for(x: Tensor, window: Sequence[int]) -> tuple[Plan, tuple[int, ...]]:
    """The plan for `patch`, and the height and width of the input, the output and the patches."""
    images, channels, h, w = x.shape
    (_, sh, _, _, oh), (_, sw, _, _, ow) = window[:5], window[5:]
    # With padding the last window can start beyond the input, and it too needs a patch.
    rows, columns = max(h - 1, (oh - 1) * sh) // 2 + 1, max(w - 1, (ow - 1) * sw) // 2 + 1
    plan = _plan(channels, channels if is_packed(x) else 1, h * w, images * rows * columns)
    return plan, (h, w, oh, ow, rows, columns)


def most_windows(kernel: int, stride: int, padding: int, dilation: int) -> int:
    """How many windows can touch one patch, along one axis."""
    reach = (kernel - 1) * dilation
    tops = range(padding, padding + 2 * stride, 2)
    return max((top + 1) // stride + (reach - top) // stride + 1 for top in tops)


@gpu.device_function
def share_of(plan: Any, block: int, thread: int, threads: int) -> Any:
    """A thread's channel, its first quad and its step. A spare thread gets no quads."""
    channels, _, _, quads, tile, slices = plan
    piece, group = split(block, split(channels + tile - 1, tile)[0])
    (walker, lane), walkers = split(thread, tile), split(threads, tile)[0]
    k = group * tile + lane
    first = piece * walkers + walker if k < channels else quads
    return index(min(k, channels - 1)), index(first), index(slices * walkers)


@gpu.device_function
def part_of(plan: Any, block: int, thread: int) -> Any:
    """Where a thread puts its block's result in a channels × slices table, or -1 for nowhere."""
    channels, _, _, _, tile, slices = plan
    piece, group = split(block, split(channels + tile - 1, tile)[0])
    k = group * tile + thread
    return index(k * slices + piece if thread < tile and k < channels else -1)


@gpu.device_function
def origin(plan: Any, image: int, k: int, size: int) -> Any:
    """The address of channel `k`'s first element in an image of `size` pixels."""
    return offset(k if plan[1] > 1 else k * size, image, plan[0] * size)


@gpu.device_function
def quad(plan: Any, k: int, number: int) -> Any:
    """Four addresses, a quarter of an image apart. Those beyond its end repeat the first."""
    depth, size = plan[1], plan[2]
    quarter = index((size + 3) >> 2)
    image, pixel = split(number, quarter)
    at = offset(origin(plan, image, k, size), pixel, depth)
    gap, left = index(quarter * depth), index(size - pixel)
    return (
        at,
        offset(at, 1, gap) if left > quarter else at,
        offset(at, 2, gap) if left > index(2 * quarter) else at,
        offset(at, 3, gap) if left > index(3 * quarter) else at,
    )


@gpu.device_function
def patch(sizes: Any, number: int) -> Any:
    """A patch's image, top row and left column, and its four places (row × width + column)."""
    h, w, _, _, rows, columns = sizes
    line, column = split(number, columns)
    image, row = split(line, rows)
    top, left = index(2 * row), index(2 * column)
    above, below = min(top, index(h - 1)) * w, min(index(top + 1), index(h - 1)) * w
    near, far = min(left, index(w - 1)), min(index(left + 1), index(w - 1))
    places = index(above + near), index(above + far), index(below + near), index(below + far)
    return image, top, left, places


@gpu.device_function
def addresses(start: int, depth: int, places: Any) -> Any:
    return (
        offset(start, places[0], depth),
        offset(start, places[1], depth),
        offset(start, places[2], depth),
        offset(start, places[3], depth),
    )


@gpu.device_function
def load_four(x: Any, at: Any) -> Any:
    return gpu.load(x, at[0]), gpu.load(x, at[1]), gpu.load(x, at[2]), gpu.load(x, at[3])


@gpu.device_function
def tally(sums: Any, values: Any, counted: Any) -> Any:
    """Add a quad to (count, pivot, sum, sum of squares).

    The sums are about the thread's first value, so that a large mean cannot cancel the variance.
    """
    n, pivot, total, square = sums
    pivot = values[0] if n == ZERO else pivot
    for i in range(4):
        d = values[i] - pivot if counted[i] else ZERO
        n, total, square = n + (ONE if counted[i] else ZERO), total + d, square + d * d
    return n, pivot, total, square
