"""A loader and its consumer, and the timing of one epoch of them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.data.images import stock
from perfnb.data.images.decoder import BadImage
from perfnb.data.images.loader import Images
from perfnb.data.images.options import IMAGE_SIZE
from perfnb.suites.ingest.samples import at_most, opened
from perfnb.training import models
from perfnb.trials.timing import wait_for

BATCH_SIZE = 32
FIRST_EPOCH = 1024
"""The most images in the first epoch, which is the warm-up."""
_CLASSES = 1000


@dataclass(frozen=True)
class Setup:
    path: str
    count: int
    """The most images in an epoch."""
    max_bytes: int | None = None
    stock_workers: int | None = None
    """For a DataLoader with Pillow; None for perfnb."""
    consumer: str = "nothing"
    device: str = "cpu"

    def images(self) -> Images:
        whole = opened(self.path, batch_size=BATCH_SIZE, max_bytes=self.max_bytes)
        return at_most(whole, self.count)

    def batches(self, loader: Images) -> Iterable[Any]:
        return loader if self.stock_workers is None else _Stock(loader, self.stock_workers)


class _Keys:
    def __init__(self, loader: Images) -> None:
        self._loader, self._epochs = loader, itertools.count(1)

    def __iter__(self) -> Iterator[list[stock.Key]]:
        yield from self._loader.keys(next(self._epochs))


class _Stock:
    """A DataLoader with persistent workers that yields the same order and crops as `loader`."""

    def __init__(self, loader: Images, workers: int) -> None:
        store, decoder = loader.catalog.store, loader.decoder
        self._loader = stock.data_loader(store, decoder, _Keys(loader), workers, persistent=True)

    def __iter__(self) -> Iterator[Any]:
        for batch, bad in self._loader:
            if bad:
                raise BadImage(next(iter(bad.values())))
            yield batch


def consumer(name: str, device: torch.device) -> Callable[[Tensor, Tensor], None]:
    """Return what to do with each batch: nothing, or a training step of a stock model."""
    if name == "nothing":
        return lambda inputs, labels: None
    model = models.build(name, (3, IMAGE_SIZE, IMAGE_SIZE), _CLASSES).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step(inputs: Tensor, labels: Tensor) -> None:
        with torch.enable_grad():
            F.cross_entropy(model(inputs.to(device)), labels.to(device) % _CLASSES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Contender:
    def __init__(self, setup: Setup, batches: Iterable[Any] | None = None) -> None:
        """`batches` replace the setup's loader, and then the first epoch is not shortened."""
        self._setup, self._batches = setup, batches
        self._device = torch.device(setup.device)
        self._consume = consumer(setup.consumer, self._device)

    def epoch(self) -> tuple[float, float]:
        """Return the seconds in all and to the first batch. Epoch 1 includes opening the path."""
        began, first, shortened = time.perf_counter(), None, None
        if self._batches is None:
            shortened = self._setup.images()
            whole, shortened.catalog = shortened.catalog, at_most(shortened, FIRST_EPOCH).catalog
            self._batches = self._setup.batches(shortened)
        for inputs, labels in self._batches:
            first = first or time.perf_counter()
            self._consume(inputs, labels)
        wait_for(self._device)
        if shortened is not None:
            shortened.catalog = whole
        assert first is not None
        return time.perf_counter() - began, first - began
