"""Shares the data out: of N ranks, each takes every Nth batch of what one process would see.

So a step's batches, joined, are one process's batch at N times the size.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from perfnb.data.arrays import ArrayBatches
from perfnb.data.images.loader import Images
from perfnb.data.iterables import length
from perfnb.data.randomness import random_state, seed_everything, set_random_state
from perfnb.distributed.collectives import Ranks
from perfnb.distributed.fingerprints import fingerprint, is_indexed
from perfnb.records.record import Record
from perfnb.training.inputs import Inputs
from perfnb.training.job import Job

_SHARED = "The batches are shared out among them."
_OWN = "Each takes its data as its own share, since that is not known to be the same on all."


def can_be_shared(source: Any) -> bool:
    """Any other source may shuffle by itself, and so differently on each rank."""
    return isinstance(source, ArrayBatches | Images | list | tuple) or is_indexed(source)


class Sharing:
    """Is called with a job's inputs, on every rank.

    With `is_copy`, all ranks are known to hold the same data. Otherwise data that differs among
    them, or that cannot be looked into, counts as shared out by the user.
    """

    def __init__(
        self, ranks: Ranks, is_copy: bool, feed: Callable[[Images], Iterable[Any]] | None = None
    ) -> None:
        self._ranks, self._is_copy, self._feed = ranks, is_copy, feed
        self._is_shared = self._parted = False

    def __call__(self, inputs: Inputs) -> tuple[Inputs, int | None]:
        """This rank's inputs, and the most batches that any rank has in an epoch."""
        train, val = self._share(inputs.train), inputs.val
        if any(self._ranks.everyones(val is not None)):  # a script may validate on one rank
            val = self._share([] if val is None else val)
        self._is_shared = train is not inputs.train
        if set_epoch := getattr(getattr(inputs.train, "sampler", None), "set_epoch", None):
            self._ranks.on_epoch.append(lambda epoch: set_epoch(epoch - 1))
        lengths = self._ranks.everyones(length(train))
        most = None if None in lengths else max(lengths)
        return dataclasses.replace(inputs, train=train, val=val), most

    def join(self, job: Job, record: Record) -> None:
        """Make the job, whose inputs have been shared, one rank's part of the whole."""
        job.ranks = ranks = self._ranks
        ranks.align(job)
        # Ranks that were seeded alike would drop out the same units. But a user's own sharing may
        # rest on that, as when each takes a slice of the same shuffle.
        states = ranks.everyones(torch.get_rng_state().numpy().tobytes())
        self._parted = self._is_shared and len(set(states)) == 1
        if self._parted and ranks.rank:
            seed_everything((int(torch.randint(2**32, ())) + ranks.rank) % 2**32)
        record.notes["ranks"] = f"{ranks.size} processes. {_SHARED if self._is_shared else _OWN}"

    def leave(self) -> None:
        """Ranks that drew alike before the job do so again."""
        if self._parted:
            set_random_state(self._ranks.everyones(random_state())[0])

    def _share(self, source: Any) -> Any:
        rank, size = self._ranks.rank, self._ranks.size
        if not self._is_copy:
            marks = self._ranks.everyones(fingerprint(source))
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
        if is_indexed(source):
            name = "sampler" if source.batch_sampler is None else "batch_sampler"
            other = copy.copy(source)
            vars(other).update({name: _Dealt(getattr(source, name), self._ranks)}, _iterator=None)
            return other
        return source[rank::size]


class _Dealt:
    """Rank 0 draws an epoch's order, as it would alone. An epoch's first batch is always loaded on
    the training thread, so this never overlaps another collective call."""

    draws_at_the_start = True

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
