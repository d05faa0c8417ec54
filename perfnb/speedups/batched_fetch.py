"""Fetch a TensorDataset's batch with one index, in place of a row at a time and a stack."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from perfnb.data.datasets import collate_into_cache
from perfnb.memory.cache import new_tensor
from perfnb.probes.patches import patched
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target

_CODE = """
if {loader}.batch_sampler is not None:  # the dataset is given each batch's indices at once
    {loader} = torch.utils.data.DataLoader(
        {loader}.dataset, batch_size=None, sampler={loader}.batch_sampler,
        num_workers={loader}.num_workers, pin_memory={loader}.pin_memory,
        generator={loader}.generator,
    )
"""


class BatchedFetch(Speedup):
    name, title, effect, finding = "batched_fetch", "batched fetch", Effect.EXACT, "input"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if not any(
            isinstance(x, DataLoader) and _fits(x, x._auto_collation) for x in target.loaders
        ):
            return "the data is not a TensorDataset with the default collate"
        return profile.why_loading_is_fine() or [True]

    def priority(self, profile: Profile) -> float:
        return 2.0  # it removes the work that the other loading speed-ups only move

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        # Patching torch's fetcher reaches loaders in mid-epoch and forked workers, and leaves the
        # loader's sampler, length and random draws alone.
        return patched(_MapDatasetFetcher, "fetch", _batched)

    def snippet(self, target: Target, value: Any) -> str:
        return target.for_each("loader", _CODE)


def _fits(owner: Any, collates: bool) -> bool:
    """`owner` is a loader or its fetcher. A subclass of a dataset may fetch in its own way."""
    dataset = owner.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return (
        collates
        and owner.collate_fn in (default_collate, collate_into_cache)
        and type(dataset) is TensorDataset
        and not hasattr(dataset, "__getitems__")
        and all(map(_is_plain, dataset.tensors))
    )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.requires_grad or tensor.is_quantized)


def _batched(fetch_rows: Any) -> Any:
    @functools.wraps(fetch_rows)
    def fetch(fetcher: Any, indices: Any) -> Any:
        rows = _rows(fetcher.dataset, indices) if _fits(fetcher, fetcher.auto_collation) else None
        if rows is None:
            return fetch_rows(fetcher, indices)
        dataset, index = rows
        into_cache = fetcher.collate_fn is collate_into_cache
        return [_take(tensor, index, into_cache) for tensor in dataset.tensors]

    return fetch


def _rows(dataset: Any, indices: Any) -> tuple[TensorDataset, Tensor] | None:
    """The innermost dataset and the rows of it, or None for indices that torch should judge."""
    while type(indices) is list and indices and isinstance(indices[0], int | np.integer):
        if type(dataset) is TensorDataset:
            rows = np.asarray(indices)
            is_valid = rows.dtype == np.int64 and 0 <= rows.min() <= rows.max() < len(dataset)
            return (dataset, torch.from_numpy(rows)) if is_valid else None
        chosen, dataset = dataset.indices, dataset.dataset
        is_array = isinstance(chosen, Tensor | np.ndarray)
        indices = chosen[indices].tolist() if is_array else [chosen[i] for i in indices]
    return None


def _take(tensor: Tensor, index: Tensor, into_cache: bool) -> Tensor:
    if tensor.ndim > 3 and not tensor.is_contiguous():  # stacking may keep a channels-last layout
        return default_collate([tensor[row] for row in index.tolist()])
    if into_cache and tensor.is_cpu and tensor.ndim > 1:
        out = new_tensor((len(index), *tensor.shape[1:]), tensor.dtype)
        return torch.index_select(tensor, 0, index, out=out)
    return tensor.index_select(0, index.to(tensor.device))
