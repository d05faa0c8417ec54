"""Feeds images through Ray Data: read where the files are, and decoded anywhere in the cluster.

The batches are exactly those that the loader would give by itself.
"""

from __future__ import annotations

import itertools
import logging
import math
import pickle
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch
from ray import cloudpickle  # a transform may be a lambda, or be defined in a notebook

from perfnb.data.images.loader import Images, Pair
from perfnb.distributed.ray.actors import Gate
from perfnb.distributed.ray.cluster import actor_on, joined, on_node
from perfnb.errors import PerfnbError
from perfnb.recording.roles import Role, role

_AHEAD_FOR_EACH_DECODER = 4


class RayBatches:
    """Batches that are read on `node`, and decoded by `decoders` actors with a CPU each.

    With 0, one actor decodes without reserving a CPU. One pipeline serves all epochs, since it
    takes seconds to start. With `runs_on`, it also prefetches the start of the next epoch.
    """

    loads_ahead = True

    def __init__(self, loader: Images, node: str, decoders: int, runs_on: bool = True) -> None:
        self._loader, self._node, self._decoders, self._runs_on = loader, node, decoders, runs_on
        self._stream: _Stream | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def start(self) -> None:
        """Start the pipeline and wait for its first batch. Iterating does this if needed."""
        loader = self._loader
        if len(loader) and (self._stream is None or self._stream.taken % len(loader)):
            self.close()  # discard an epoch that a `break` left unfinished
            self._stream = _Stream(loader, loader.progress.epoch + 1, self._node, self._decoders)
            self._stream.wait(math.inf if self._runs_on else len(loader))

    @role(Role.RAY_DATA)
    def __iter__(self) -> Iterator[Pair]:
        self.start()
        loader, stream = self._loader, self._stream
        loader.progress.epoch += 1
        if stream is None:
            return
        end = stream.taken + len(loader)
        while stream.taken < end:
            row = stream.take(math.inf if self._runs_on else end)
            labels, bad = pickle.loads(row["rest"][0].as_py())
            if bad:
                loader.skip(bad)
            if len(labels):
                inputs = np.frombuffer(row["inputs"][0].as_buffer(), np.float32)
                # A copy: Ray's memory is read-only, and a model may change its input.
                copy = torch.tensor(inputs.reshape(-1, *loader.recipe.shape))
                yield copy, torch.from_numpy(labels)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None


class _Stream:
    """Streams all epochs from `epoch` on. A batch is one row and block, so Ray keeps it whole."""

    def __init__(self, loader: Images, epoch: int, node: str, decoders: int) -> None:
        import ray.data

        assert ray.is_initialized(), "Ray Data would start a cluster of its own"
        self.taken = 0
        self._next: pa.Table | None = None
        size, nbytes = max(1, decoders), loader.batch_size * loader.recipe.nbytes
        self._ahead = max(1, min(_AHEAD_FOR_EACH_DECODER * size, loader.max_bytes // nbytes))
        self._gate = actor_on(node, Gate)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        dataset = ray.data.from_items([0], override_num_blocks=1)
        context = dataset.context
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_min_block_size = context.target_max_block_size = 1
        context.execution_options.preserve_order = True
        by_row: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        read = partial(_read, loader, epoch, self._gate)
        decoded = dataset.map_batches(read, num_cpus=0, **by_row, **on_node(node)).map_batches(
            _Decoding,
            compute=ray.data.ActorPoolStrategy(size=size),
            num_cpus=min(1, decoders),
            memory=2**20,  # keeps Ray from fusing both steps onto the files' node
            **by_row,
        )
        self._rows: Any = iter(decoded.iter_batches(prefetch_batches=0, **by_row))

    def wait(self, last: float) -> None:
        """Wait for the next row, and let the reader run ahead as far as row `last`."""
        if self._next is None:
            self._gate.allow.remote(min(last, self.taken + 1 + self._ahead))
            try:
                self._next = next(self._rows)
            except ray.exceptions.RayError as error:
                raise _users_error_in(error) or error from None

    def take(self, last: float) -> pa.Table:
        self.wait(last)
        row, self._next = self._next, None
        self.taken += 1
        return row

    def close(self) -> None:
        self._rows.close()
        ray.kill(self._gate)


def _read(loader: Images, first: int, gate: Any, start: pa.Table) -> Iterator[pa.Table]:
    done = allowed = 0
    decoder = loader.decoder
    for epoch in itertools.count(first):
        batches = loader.encoded(epoch)
        for _ in range(len(loader)):
            if done == allowed:
                allowed = ray.get(gate.more_than.remote(done))
            items, done = next(batches), done + 1
            yield _row(batch=cloudpickle.dumps((decoder, items, epoch)))


class _Decoding:
    """A class, so that Ray uses actors. It would end a task's idle process during validation."""

    def __call__(self, row: pa.Table) -> pa.Table:
        (decoder, items, epoch), bad = pickle.loads(row["batch"][0].as_py()), dict[str, str]()
        inputs, labels = decoder(items, epoch, bad)
        return _row(inputs=inputs.tobytes(), rest=pickle.dumps((labels, bad)))


def _row(**values: bytes) -> pa.Table:
    return pa.table({name: pa.array([value], pa.large_binary()) for name, value in values.items()})


def _users_error_in(error: BaseException | None) -> PerfnbError | None:
    while error is not None and (hasattr(error, "cause") or not isinstance(error, PerfnbError)):
        error = getattr(error, "cause", None) or error.__cause__
    return error


@contextmanager
def on_cluster(address: str, loader: Images) -> Iterator[RayBatches]:
    """The loader's batches, decoded by all of a cluster's CPUs, to be timed an epoch at a time."""
    with joined(address):
        cpus = int(ray.cluster_resources().get("CPU", 0))
        node = ray.get_runtime_context().get_node_id()
        with closing(RayBatches(loader, node, cpus, runs_on=False)) as batches:
            yield batches
