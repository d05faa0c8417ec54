"""`bench memory`: what it costs to get an array and write it once."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from perfnb.memory.cache import ArrayCache
from perfnb.memory.heap import retain_heap
from perfnb.trials.timing import Candidate

SIZES = (4 << 10, 1 << 20, 16 << 20, 128 << 20)


def cases(device: torch.device) -> Iterator[tuple[str, list[Candidate]]]:
    for nbytes in SIZES:
        size = f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
        yield f"allocate and fill, {size}", _candidates(nbytes, device)


def _candidates(nbytes: int, device: torch.device) -> list[Candidate]:
    count, cache = nbytes // 4, ArrayCache(2 * nbytes, device=device)
    source, target = torch.ones(count, device=device), torch.ones(count, device=device)

    def stock() -> None:
        torch.empty(count, device=device).fill_(1)

    found = [
        Candidate("torch.empty", "baseline", nbytes, stock),
        Candidate("ArrayCache", "candidate", nbytes, lambda: cache.empty(count).fill_(1)),
    ]
    if device.type == "cpu":
        # glibc takes some calls to start reusing an aligned block, and the heap grows until then.
        found.append(Candidate("retain_heap", "candidate", nbytes, stock, retain_heap, 12))
    return [*found, Candidate("plain copy", "copy", 2 * nbytes, lambda: target.copy_(source))]
