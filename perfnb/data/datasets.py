"""Batches from a user's Dataset, and what a built-in model needs to know about user data."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from perfnb.data.iterables import length
from perfnb.data.randomness import random_state_kept
from perfnb.errors import PerfnbError
from perfnb.memory.cache import new_tensor

_SCAN_SECONDS = 2.0


def _is_hugging_face(source: Any, kind: str) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), kind, ()))


def is_stream(source: Any) -> bool:
    return isinstance(source, IterableDataset) or _is_hugging_face(source, "IterableDataset")


def is_dataset(source: Any) -> bool:
    """Whether `source` gives single samples, which are still to be batched."""
    return isinstance(source, Dataset) or is_stream(source) or _is_hugging_face(source, "Dataset")


def loader_for(dataset: Any, batch_size: int, shuffle: bool, cached: bool) -> DataLoader[Any]:
    if _is_hugging_face(dataset, "IterableDataset") or (
        _is_hugging_face(dataset, "Dataset") and dataset.format["type"] is None
    ):
        dataset = dataset.with_format("torch")  # torch would collate rows of lists transposed
    if not is_stream(dataset) and length(dataset) is None:
        raise PerfnbError(
            f"{type(dataset).__name__} has no __len__; add one, or make it an IterableDataset."
        )
    collate_fn = collate_into_cache if cached else None
    return DataLoader(
        dataset, batch_size, shuffle and not is_stream(dataset), collate_fn=collate_fn
    )


def changed_copy(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A loader of the same class over the same dataset and sampler, with workers of its own."""
    other = copy.copy(loader)
    # DataLoader.__setattr__ refuses some of these once a loader is made.
    vars(other).update(attributes, _iterator=None)
    return other


def with_workers(loader: DataLoader[Any], workers: int) -> DataLoader[Any]:
    if workers:
        return changed_copy(
            loader, num_workers=workers, prefetch_factor=loader.prefetch_factor or 2
        )
    unset = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
    return changed_copy(loader, num_workers=0, **unset)


def collate_into_cache(samples: list[Any]) -> Any:
    return collate(samples, collate_fn_map={**default_collate_fn_map, Tensor: _stack})


def _stack(samples: Sequence[Tensor], **options: Any) -> Any:
    first = samples[0]
    # Labels are too small to gain. Anything unusual is left to torch, with its result and errors.
    if first.ndim == 0 or not all(
        type(t) is Tensor
        and t.is_cpu
        and t.layout == torch.strided
        and not t.requires_grad
        and (t.dtype, t.shape) == (first.dtype, first.shape)
        and t.is_contiguous()
        for t in samples
    ):
        return default_collate_fn_map[Tensor](samples, **options)
    return torch.stack(tuple(samples), out=new_tensor((len(samples), *first.shape), first.dtype))


def shape_and_classes(source: Any) -> tuple[tuple[int, ...], int]:
    """One input's shape and the number of classes, found by indexing and never by iterating."""
    batched = isinstance(source, list | tuple)
    items = source if batched else getattr(source, "dataset", None)
    if isinstance(source, DataLoader) and source.batch_sampler is None:
        batched = True
    if not isinstance(items, IterableDataset) and length(items):
        with random_state_kept():
            first = items[0]  # type: ignore[index]
            if isinstance(first, list | tuple) and len(first) == 2 and hasattr(first[0], "shape"):
                label_shape = getattr(first[1], "shape", ())[1 if batched else 0 :]
                one_hot = len(label_shape) == 1 and label_shape[0] > 1
                classes = label_shape[0] if one_hot else _classes(items)
                if classes is not None:
                    return tuple(first[0].shape[1 if batched else 0 :]), classes
    raise PerfnbError(
        "A built-in model needs the input shape and the number of classes, which this data does "
        "not tell; use a Dataset of (input, label) with a `classes` list, or your own nn.Module."
    )


def _classes(items: Any) -> int | None:
    while isinstance(items, Subset):
        items = items.dataset
    if names := length(getattr(items, "classes", None)):
        return names
    if isinstance(items, TensorDataset):
        return int(items.tensors[1].max()) + 1
    deadline = time.monotonic() + _SCAN_SECONDS
    highest = 0
    for index in range(len(items)):
        label = items[index][1]
        if isinstance(label, str) or time.monotonic() > deadline:
            return None
        highest = max(highest, int(torch.as_tensor(label).max()))
    return highest + 1
