"""Tells whether ranks hold the same data, from a few of its items."""

from __future__ import annotations

import hashlib
import numbers
import os
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from perfnb.data.arrays import ArrayBatches
from perfnb.data.datasets import with_workers
from perfnb.data.images.loader import Images
from perfnb.data.iterables import length
from perfnb.data.randomness import random_state_kept, seed_everything
from perfnb.data.trees import leaves

_WHOLE_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_DEPTH = 4
"""How deep to look into nested objects."""


def is_indexed(source: Any) -> bool:
    return (
        isinstance(source, DataLoader)
        and not isinstance(source.dataset, IterableDataset)
        and length(source) is not None
    )


def fingerprint(source: Any, workers: int | None = None) -> str | None:
    """Hash the data, to compare it between ranks. Return None if it cannot be inspected."""
    if isinstance(source, Images):
        return _digest(source.identity())
    if isinstance(source, ArrayBatches):
        return _digest([source.labels, source.inputs[_spread(source.labels)]])
    if isinstance(source, list | tuple):
        return _digest([len(source), *(source[at] for at in _spread(source))])
    if not is_indexed(source):
        return None
    is_batched_by_torch = type(source.batch_sampler) in (data.BatchSampler, type(None))
    sampler = getattr(source.batch_sampler, "sampler", source.sampler)
    if not is_batched_by_torch or type(sampler) not in _WHOLE_SAMPLERS:
        return None
    items = _of_items(source if workers is None else with_workers(source, workers))
    chosen = torch.tensor(sorted(map(int, getattr(sampler, "indices", ()))))
    return None if None in items else _digest([len(source), len(source.dataset), chosen, items])


def _spread(items: Any) -> list[int]:
    return sorted({0, len(items) // 2, len(items) - 1}) if len(items) else []


def _of_items(loader: DataLoader[Any]) -> list[str | None]:
    """Hash a few items, in a worker if the loader has any."""
    # A file that the Dataset opened here would be shared by later workers, whose seeks would race.
    probe = with_workers(loader, min(1, loader.num_workers))
    vars(probe).update(
        sampler=_spread(loader.dataset),
        batch_sampler=None,
        collate_fn=_digest,
        generator=torch.Generator().manual_seed(0),
        persistent_workers=False,
        pin_memory=False,
    )
    with random_state_kept():  # random transforms must draw alike on all ranks
        seed_everything(0, cpu_only=True)
        return list(probe)


def _digest(tree: Any) -> str | None:
    found = hashlib.sha256()
    return found.hexdigest() if _add(tree, found, _DEPTH) else None


def _add(tree: Any, found: Any, depth: int) -> bool:
    """Add `tree` to the hash. Return False if a part of it cannot be inspected."""
    for leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        if hasattr(leaf, "tobytes"):
            found.update(leaf.tobytes())
        elif leaf is None or isinstance(leaf, str | bytes | numbers.Number | os.PathLike):
            found.update(repr(leaf).encode())
        elif not (depth and getattr(leaf, "__dict__", None) and _add(vars(leaf), found, depth - 1)):
            return False
    return True
