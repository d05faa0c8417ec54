"""Feeds images through Ray Data: read where the files are, and decoded anywhere in the cluster.

The batches are exactly those that the loader would give by itself.
"""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from perfnb.data.images.decoder import Decoder
from perfnb.data.images.loader import Images, Pair
from perfnb.distributed.ray_cluster import joined, on_node
from perfnb.errors import PerfnbError


class RayBatches:
    """`node` has the files. `decoders` is how many tasks may decode at once, each on a free CPU;
    with 0, one does so beside whatever else is running."""

    loads_ahead = True

    def __init__(self, loader: Images, node: str, decoders: int) -> None:
        self._loader, self._node, self._decoders = loader, node, decoders

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Pair]:
        import ray

        assert ray.is_initialized(), "Ray Data would start a cluster of its own"
        loader = self._loader
        loader.progress.epoch += 1
        if not len(loader):
            return
        dataset, shape = self._dataset(loader.progress.epoch), (-1, *loader.recipe.shape)
        try:
            for row in dataset.iter_batches(batch_size=1, batch_format="pyarrow"):
                labels, bad = pickle.loads(row["rest"][0].as_py())
                if bad:
                    loader._skip(bad)
                if len(labels):
                    inputs = np.frombuffer(row["inputs"][0].as_buffer(), np.float32).reshape(shape)
                    # A copy: Ray's memory is read-only, and a model may change its input.
                    yield torch.tensor(inputs), torch.from_numpy(labels)
        except ray.exceptions.RayError as error:
            raise _users_error_in(error) or error from None

    def _dataset(self, epoch: int) -> Any:
        """A row is a whole batch and a block of its own, so that Ray neither joins nor splits."""
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        dataset = ray.data.from_items([epoch], override_num_blocks=1)
        context = dataset.context
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_min_block_size = context.target_max_block_size = 1
        options = context.execution_options
        options.preserve_order = True
        budget = self._loader.max_bytes
        options.resource_limits = options.resource_limits.copy(object_store_memory=budget)
        by_row: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        read = partial(_read, self._loader, epoch)
        decode = partial(_decode, replace(self._loader.decoder, skip_errors=True), epoch)
        # They ask for different resources, or Ray would fuse them on the files' node.
        encoded = dataset.map_batches(read, num_cpus=0, **by_row, **on_node(self._node))
        tasks = ray.data.TaskPoolStrategy(size=max(1, self._decoders))
        return encoded.map_batches(
            decode, num_cpus=min(1, self._decoders), memory=2**20, compute=tasks, **by_row
        )


def _read(loader: Images, epoch: int, _: pa.Table) -> Iterator[pa.Table]:
    for items in loader.encoded(epoch):
        yield _row(items=pickle.dumps(items))


def _decode(decoder: Decoder, epoch: int, row: pa.Table) -> pa.Table:
    bad: dict[str, str] = {}
    inputs, labels = decoder(pickle.loads(row["items"][0].as_py()), epoch, bad)
    return _row(inputs=inputs.tobytes(), rest=pickle.dumps((labels, bad)))


def _row(**values: bytes) -> pa.Table:
    return pa.table({name: pa.array([value], pa.large_binary()) for name, value in values.items()})


def _users_error_in(error: BaseException | None) -> PerfnbError | None:
    while error is not None and (hasattr(error, "cause") or not isinstance(error, PerfnbError)):
        error = getattr(error, "cause", None) or error.__cause__
    return error


@contextmanager
def on_cluster(address: str, loader: Images) -> Iterator[RayBatches]:
    """The loader's batches, decoded by all of a cluster's CPUs."""
    with joined(address):
        import ray

        cpus = int(ray.cluster_resources().get("CPU", 0))
        yield RayBatches(loader, ray.get_runtime_context().get_node_id(), cpus)
