"""The baseline loader: a torch DataLoader whose Dataset opens each image with Pillow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from perfnb.data.images.catalog import Files, Streams
from perfnb.data.images.decoder import Decoder, Item
from perfnb.data.images.reading import read_item

Key = tuple[int, int | None, Item]
"""(epoch, row, item). The worker reads `row`; for streams it is None, and `item` has the bytes."""
Skipped = dict[str, str]


class _Pictures(Dataset[Any]):
    def __init__(self, files: Files | None, decoder: Decoder) -> None:
        self._files, self._decoder = files, decoder

    def __getitem__(self, key: Key) -> tuple[Tensor, int] | Skipped:
        epoch, row, item = key
        if self._files is not None and row is not None:
            item = read_item(self._files, row, item.label, item.position)
        bad: Skipped = {}  # it is returned, since the DataLoader would wrap a raised error
        inputs, _ = self._decoder([item], epoch, bad)
        return bad or (torch.from_numpy(inputs[0]), item.label)


def _collate(samples: list[Any]) -> tuple[Any, Skipped]:
    good = [sample for sample in samples if not isinstance(sample, dict)]
    bad = {name: why for s in samples if isinstance(s, dict) for name, why in s.items()}
    return tuple(default_collate(good)) if good else None, bad


def data_loader(
    store: Files | Streams,
    decoder: Decoder,
    batches: Iterable[list[Key]],
    workers: int,
    persistent: bool = False,
) -> DataLoader[Any]:
    """Return a DataLoader of (batch, errors of skipped images). An empty batch is None."""
    return DataLoader(
        _Pictures(None if isinstance(store, Streams) else store, replace(decoder, stock=True)),
        batch_sampler=batches,
        num_workers=workers,
        collate_fn=_collate,
        persistent_workers=persistent and workers > 0,
        generator=torch.Generator(),  # leaves the global generator untouched
    )
