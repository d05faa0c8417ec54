"""How many samples a batch or a model's input holds."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler

from perfnb.data.trees import sample_count


def of_values(values: Any) -> int:
    """The length of the first array."""
    first = values[0] if type(values) in (list, tuple) and values else values
    if type(first) is PackedSequence:
        return int(first.batch_sizes[0])
    try:
        return first.shape[0] if type(first) is Tensor and first.ndim else sample_count(values)
    except RuntimeError:  # a nested tensor has no shape
        return 1


def of_batch(batch: Any, iterator: Any) -> int:
    """Prefer the sampler's batch size, since a batch may be time-first, packed or a graph."""
    size = of_values(batch)
    sampler = getattr(iterator, "_index_sampler", None)
    if type(sampler) is not BatchSampler or sampler.batch_size in (size, 1):
        return size
    if not hasattr(type(sampler.sampler), "__len__"):  # the dataset is iterable
        return size
    left = len(sampler.sampler) - (iterator._num_yielded - 1) * sampler.batch_size  # type: ignore[arg-type]
    return min(sampler.batch_size, left) if left > 0 else size
