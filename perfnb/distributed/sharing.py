"""Shares the data out: of N ranks, each takes every Nth batch of what one process would see.

So a step's batches, joined, are one process's batch at N times the size.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from perfnb.data.arrays import ArrayBatches
from perfnb.data.datasets import random_state_kept
from perfnb.data.images.loader import Images
from perfnb.data.iterables import length
from perfnb.data.trees import leaves
from perfnb.distributed.collectives import Ranks
from perfnb.records.record import Record
from perfnb.training.inputs import Inputs
from perfnb.training.job import Job, seed_everything

_WHOLE_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_SHARED = "The batches are shared out among them."
_OWN = "Each takes its data as its own share, since that is not known to be the same on all."


class Sharing:
    """Is called with a job's inputs, on every rank.

    With `is_copy`, all ranks are known to hold the same data. Otherwise data that differs among
    them, or that cannot be looked into, counts as shared out by the user.
    """

    def __init__(
        self, ranks: Ranks, is_copy: bool, feed: Callable[[Images], Iterable[Any]] | None = None
    ) -> None:
        self._note = ""
        self._ranks, self._is_copy, self._feed = ranks, is_copy, feed

    def __call__(self, inputs: Inputs) -> tuple[Inputs, int | None]:
        """This rank's inputs, and the most batches that any rank has in an epoch."""
        train = self._share(inputs.train)
        val = None if inputs.val is None else self._share(inputs.val)
        self._note = _OWN if train is inputs.train else _SHARED
        if set_epoch := getattr(getattr(inputs.train, "sampler", None), "set_epoch", None):
            self._ranks.on_epoch.append(lambda epoch: set_epoch(epoch - 1))
        lengths = self._ranks.everyones(length(train))
        return dataclasses.replace(inputs, train=train, val=val), (
            None if None in lengths else max(lengths)
        )

    def join(self, job: Job, record: Record, is_seeded: bool) -> None:
        """Make the job, whose inputs have been shared, one of the team's."""
        job.team = ranks = self._ranks
        ranks.align(job)
        if is_seeded and ranks.rank:  # or all would drop out the same units
            seed_everything((int(torch.randint(2**32, ())) + ranks.rank) % 2**32)
        record.notes["ranks"] = f"{ranks.size} processes. {self._note}"

    def _share(self, source: Any) -> Any:
        rank, size = self._ranks.rank, self._ranks.size
        if not self._is_copy:
            marks = self._ranks.everyones(_fingerprint(source))
            if None in marks or len(set(marks)) > 1:
                return source
        if isinstance(source, ArrayBatches):
            if source.generator is not None:
                source.generator.set_state(self._ranks.everyones(source.generator.get_state())[0])
            return dataclasses.replace(source, rank=rank, ranks=size)
        if isinstance(source, Images):
            seed = self._ranks.everyones(source.seed)[0]
            own = source.copy(given_seed=None).for_rank(rank, size, seed)
            return own if self._feed is None else self._feed(own)
        if _is_indexed(source):
            name = "sampler" if source.batch_sampler is None else "batch_sampler"
            other = copy.copy(source)
            vars(other).update({name: _Dealt(getattr(source, name), self._ranks)}, _iterator=None)
            return other
        return _EveryNth(source, rank, size)


def _is_indexed(source: Any) -> bool:
    return (
        isinstance(source, DataLoader)
        and not isinstance(source.dataset, IterableDataset)
        and length(source) is not None
    )


class _Dealt:
    """Rank 0 draws an epoch's order, as it would alone. An epoch's first batch is always loaded on
    the training thread, so this never overlaps another collective call."""

    def __init__(self, sampler: Any, ranks: Ranks) -> None:
        self._sampler, self._ranks = sampler, ranks

    def __len__(self) -> int:
        return len(range(self._ranks.rank, len(self._sampler), self._ranks.size))

    def __iter__(self) -> Iterator[Any]:
        hands, size = None, self._ranks.size
        if self._ranks.rank == 0:
            order = list(self._sampler)
            hands = [order[rank::size] for rank in range(size)]
        yield from self._ranks.dealt(hands)


class _EveryNth:
    """Each rank goes through the whole source."""

    def __init__(self, source: Any, rank: int, size: int) -> None:
        self._source, self._rank, self._size = source, rank, size

    def __len__(self) -> int:
        return len(range(self._rank, len(self._source), self._size))

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._source, self._rank, None, self._size)


def _fingerprint(source: Any) -> str | None:
    """The same on ranks that hold the same data, and None where it cannot be looked into."""
    if isinstance(source, Images):
        return _digest(source.identity())
    if isinstance(source, ArrayBatches):
        return _digest([source.labels, source.inputs[0], source.inputs[-1]])
    items, chosen = source, None
    if _is_indexed(source):
        is_batched_by_torch = type(source.batch_sampler) in (data.BatchSampler, type(None))
        sampler = getattr(source.batch_sampler, "sampler", source.sampler)
        if not is_batched_by_torch or type(sampler) not in _WHOLE_SAMPLERS:
            return None
        items, chosen = source.dataset, sorted(map(int, getattr(sampler, "indices", ())))
    elif not isinstance(source, list | tuple):
        return None
    if not (count := length(items)):
        return None
    with random_state_kept():  # random transforms must draw alike on all ranks
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        return _digest([count, len(source), str(chosen), items[0], items[count - 1]])


def _digest(tree: Any) -> str:
    found = hashlib.sha256()
    for leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf = leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        if hasattr(leaf, "tobytes"):
            found.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            found.update(repr(leaf).encode())
    return found.hexdigest()
