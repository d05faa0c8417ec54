"""Shards the data: each of N ranks takes every Nth batch of what one process would see.

One step over all ranks then equals one process's step at N times the batch size.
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
from perfnb.recording.recorder import Recorder
from perfnb.training.inputs import Inputs
from perfnb.training.job import Job

_SHARDED = "The batches are shared out among them."
_OWN = "Each takes its data as its own share, since that is not known to be the same on all."


def can_be_sharded(source: Any) -> bool:
    """Whether perfnb controls the order. Other sources may shuffle differently on each rank."""
    return isinstance(source, ArrayBatches | Images | list | tuple) or is_indexed(source)


class Sharding:
    """Shards a job's inputs. Every rank must make the same calls.

    With `same_data`, all ranks are known to hold the same data. Otherwise data that differs between
    ranks, or that cannot be inspected, is assumed to be sharded already.
    """

    def __init__(
        self,
        ranks: Ranks,
        same_data: bool,
        feed: Callable[[Images], Iterable[Any]] | None = None,
        workers: int | None = None,
    ) -> None:
        self._ranks, self._same_data, self._feed = ranks, same_data, feed
        self._workers = workers
        self._is_sharded = self._reseeded = False

    def __call__(self, inputs: Inputs) -> tuple[Inputs, int | None]:
        """Return this rank's inputs, and the most batches that any rank has in an epoch."""
        train, val = self._shard(inputs.train), inputs.val
        if any(self._ranks.all_gather(val is not None)):  # a script may validate on one rank
            val = self._shard([] if val is None else val)
        self._is_sharded = train is not inputs.train
        if set_epoch := getattr(getattr(inputs.train, "sampler", None), "set_epoch", None):
            self._ranks.on_epoch.append(lambda epoch: set_epoch(epoch - 1))
        lengths = self._ranks.all_gather(length(train))
        most = None if None in lengths else max(lengths)
        return dataclasses.replace(inputs, train=train, val=val), most

    def join(self, job: Job, recorder: Recorder) -> None:
        """Connect the job to the other ranks, once its inputs have been sharded."""
        job.ranks = ranks = self._ranks
        ranks.align(job)
        # Ranks with the same seed would draw the same dropout masks, so reseed them, unless the
        # user shards the data: each rank may then be taking a slice of the same shuffle.
        states = ranks.all_gather(torch.get_rng_state().numpy().tobytes())
        self._reseeded = self._is_sharded and len(set(states)) == 1
        if self._reseeded and ranks.rank:
            seed_everything((int(torch.randint(2**32, ())) + ranks.rank) % 2**32)
        recorder.note("ranks", f"{ranks.size} processes. {_SHARDED if self._is_sharded else _OWN}")
        ranks.add_wait = recorder.add_wait
        recorder.add_wait("backward", 0.0)

    def leave(self) -> None:
        """Give all ranks the same random state again, if `join` reseeded them."""
        if self._reseeded:
            set_random_state(self._ranks.all_gather(random_state())[0])

    def _shard(self, source: Any) -> Any:
        rank, size = self._ranks.rank, self._ranks.size
        if not self._same_data:
            prints = self._ranks.all_gather(fingerprint(source, self._workers))
            if None in prints or len(set(prints)) > 1:
                return source
        if isinstance(source, ArrayBatches):
            if source.generator is not None:
                source.generator.set_state(self._ranks.all_gather(source.generator.get_state())[0])
            return dataclasses.replace(source, rank=rank, ranks=size)
        if isinstance(source, Images):
            seed = self._ranks.all_gather(source.seed)[0]
            own = source.copy(rank=rank, world=size, given_seed=seed)
            return own if self._feed is None else self._feed(own)
        if is_indexed(source):
            name = "sampler" if source.batch_sampler is None else "batch_sampler"
            other = copy.copy(source)
            sampler = _ScatteredSampler(getattr(source, name), self._ranks)
            vars(other).update({name: sampler}, _iterator=None)
            return other
        return source[rank::size]


class _ScatteredSampler:
    """Rank 0 draws each epoch's order and scatters it. The first batch is always loaded on the
    training thread, so the scatter cannot race with the step's all-reduce."""

    draws_at_the_start = True

    def __init__(self, sampler: Any, ranks: Ranks) -> None:
        self._sampler, self._ranks = sampler, ranks

    def __len__(self) -> int:
        return len(range(self._ranks.rank, len(self._sampler), self._ranks.size))

    def __iter__(self) -> Iterator[Any]:
        shards, size = None, self._ranks.size
        if self._ranks.rank == 0:
            order = list(self._sampler)
            shards = [order[rank::size] for rank in range(size)]
        yield from self._ranks.scatter(shards)
