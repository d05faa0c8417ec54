"""`perfnb.images`, and the loader that it returns."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from perfnb.data.images import bit_depth, options, stock, transforms
from perfnb.data.images.catalog import Catalog, Numbers, Order, Streams
from perfnb.data.images.decoder import BadImage, Decoder, Item, kernel, without_remedy
from perfnb.data.images.discovery import open_splits
from perfnb.data.images.folder_labels import ClassOf
from perfnb.data.images.pipeline import BATCHES_AHEAD, Pipeline
from perfnb.data.images.reading import Reader
from perfnb.data.images.stage_times import Meter
from perfnb.errors import PerfnbError, one_of, whole_number
from perfnb.memory.cache import ArrayCache, active_cache
from perfnb.recording.recorder import current_recorder
from perfnb.recording.roles import Role, role

Pair = tuple[torch.Tensor, torch.Tensor]
_Loaded = Generator[tuple[Pair | None, dict[str, str]], None, None]
"""Yields each batch, or None if it is empty, with the errors of its skipped images."""


@dataclass
class Progress:
    """A loader's mutable state. `train`'s copy of a loader shares it with the user's original."""

    epoch: int = 0
    drawn_seed: int | None = None
    skipped: dict[str, str] = field(default_factory=dict)


class Epoch(Iterator[Pair]):
    """One pass. Its threads end with its last batch, on `close`, or when it is dropped."""

    def __init__(self, batches: Generator[Pair, None, None]) -> None:
        self._batches = batches

    def __next__(self) -> Pair:
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()


@dataclass(eq=False, repr=False)
class Images:
    """What `images` returns. Each `iter()` is the next epoch, counted from 1."""

    path: str
    catalog: Catalog
    recipe: Decoder
    """The decoder without its seed, which `decoder` adds."""
    batch_size: int
    train: bool
    given_seed: int | None
    workers: int
    max_bytes: int
    rank: int = 0
    world: int = 1
    reports: bool = True
    """Whether the loader's stage times are recorded in the run."""
    stated_by: str | None = None
    """The model config that gave the mean and std, if any."""
    progress: Progress = field(default_factory=Progress)
    _cache: ArrayCache | None = field(default=None, init=False)

    def __repr__(self) -> str:
        return (
            f"<Images {self.path!r}: {len(self.catalog):,} in {len(self.classes):,} classes, "
            f"{len(self):,} batches of {self.batch_size}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        self._order_seed()  # drawn now, so that the copy gives the same batches
        return {**vars(self), "_cache": None}

    def __len__(self) -> int:
        return len(range(self.rank, math.ceil(len(self.catalog) / self.batch_size), self.world))

    @property
    def classes(self) -> list[str]:
        """The class names, indexed by label."""
        return list(self.catalog.classes)

    @property
    def seed(self) -> int:
        """The given seed, or else one drawn from torch's generator at first use."""
        if self.given_seed is not None or not self.train:
            return self.given_seed or 0
        if self.progress.drawn_seed is None:
            self.progress.drawn_seed = int(torch.randint(2**62, (), device="cpu"))
        return self.progress.drawn_seed

    @property
    def skipped(self) -> int:
        """How many different images `skip_errors` has left out so far."""
        return len(self.progress.skipped)

    @property
    def num_workers(self) -> int:
        return self.workers

    @property
    def loads_ahead(self) -> bool:
        return self.workers > 0 and not self.recipe.uses_pillow

    @property
    def decoder(self) -> Decoder:
        return replace(self.recipe, seed=self._order_seed())

    def describe(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "batch_size": self.batch_size,
            "image_size": recipe.image_size,
            "input_shape": list(recipe.shape),
            "mean": None if recipe.tensor_shape else list(recipe.mean),
            "std": None if recipe.tensor_shape else list(recipe.std),
            **({"mean_and_std_from": self.stated_by} if self.stated_by else {}),
            **({"value_range": list(recipe.levels[:2])} if recipe.levels else {}),
            "augment": self.train and recipe.augment,
            "transform": None if recipe.transform is None else transforms.name(recipe.transform),
            "images": len(self.catalog),
            "loader": "DataLoader with Pillow" if recipe.stock else "perfnb.images",
            "loader_workers": self.workers,
        }

    def identity(self) -> list[Any]:
        """Return a value that is equal for loaders of the same images, on any machine."""
        part = self.catalog
        return [part.rows, part.labels, part.classes, part.store.fingerprint(), self.batch_size]

    def copy(self, **changes: Any) -> Images:
        """Return a copy that counts its epochs and skipped images separately from now on."""
        progress = replace(self.progress, skipped=dict(self.progress.skipped))
        return replace(self, progress=progress, **changes)

    def encoded(self, epoch: int) -> Iterator[list[Item]]:
        """Yield the epoch's batches as encoded images, for `decoder`."""
        with closing(self._reader(epoch)) as reader:
            for positions in self._in_batches(reader.positions):
                yield [(reader.size(at), reader.item(at))[1] for at in positions]

    def keys(self, epoch: int) -> Iterator[list[stock.Key]]:
        """Yield the epoch's batches as keys, for `stock.data_loader`."""
        if isinstance(self.catalog.store, Streams):
            for items in self.encoded(epoch):
                yield [(epoch, None, item) for item in items]
            return
        rows, labels = self._order(epoch).rows, self.catalog.labels
        for positions in self._in_batches(self._positions()):
            found = ((rows.item(at), at) for at in positions)
            yield [(epoch, row, Item(b"", labels.item(row), at, "")) for row, at in found]

    def __iter__(self) -> Epoch:
        self.progress.epoch += 1
        # `decoder` draws the seed. Another thread's draw, later, would race with the step's.
        epoch, decoder = self.progress.epoch, self.decoder
        if not self.workers:
            decoder = replace(decoder, loop_thread=threading.get_ident())
        if decoder.stock:
            loaded = self._stock(epoch, decoder)
        elif not self.workers:
            loaded = self._inline(epoch, decoder)
        elif decoder.transform is not None:
            loaded = self._in_processes(epoch, decoder)
        else:
            loaded = self._threaded(epoch)
        return Epoch(self._batches(loaded))

    def _batches(self, loaded: _Loaded) -> Generator[Pair, None, None]:
        with closing(loaded):
            for batch, bad in loaded:
                if bad:
                    self.skip(bad)
                if batch is not None:
                    yield batch
                del batch  # so that its buffer can serve the next

    def skip(self, bad: dict[str, str]) -> None:
        """Record these errors, or raise the first if `skip_errors` is off."""
        first, skipped = next(iter(bad.values())), self.progress.skipped
        if not self.recipe.skip_errors:
            raise BadImage(first)
        if not skipped:
            why = without_remedy(first)
            warnings.warn(f"{why}. It is skipped; .skipped counts such images.", stacklevel=3)
        skipped.update(bad)
        if recorder := current_recorder():
            split = "images" if self.train else "validation images"
            recorder.note(split, f"{len(skipped):,} skipped, such as {next(iter(skipped))}.")

    def _threaded(self, epoch: int) -> _Loaded:
        kernel()
        if self._cache is None:
            self._cache = ArrayCache((BATCHES_AHEAD + 2) * self.batch_size * self.recipe.nbytes)
        sizes = self.batch_size, self.workers, self.max_bytes
        cache = active_cache() or self._cache
        pipeline = Pipeline(self._reader(epoch), self.decoder, epoch, *sizes, cache)
        meter = Meter(pipeline.readers, pipeline.workers, self.train)
        report = meter.report if self.reports else lambda: None
        try:
            pipeline.start()
            for _ in range(len(self)):
                report()
                yield pipeline.next_batch().whole()
        finally:
            pipeline.stop()
            report()

    def _inline(self, epoch: int, decoder: Decoder) -> _Loaded:
        for items in self.encoded(epoch):
            bad: dict[str, str] = {}
            inputs, labels = map(torch.from_numpy, decoder(items, epoch, bad))
            yield (inputs, labels) if len(labels) else None, bad

    @role(Role.STOCK_IMAGES)
    def _stock(self, epoch: int, decoder: Decoder) -> _Loaded:
        yield from self._in_processes(epoch, decoder)

    @role(Role.IMAGE_WORKERS)
    def _in_processes(self, epoch: int, decoder: Decoder) -> _Loaded:
        yield from stock.data_loader(self.catalog.store, decoder, self.keys(epoch), self.workers)

    def _order_seed(self) -> int | None:
        return self.seed if self.train else None

    def _positions(self) -> Numbers:
        positions = np.arange(len(self.catalog))
        return positions[positions // self.batch_size % self.world == self.rank]

    def _in_batches(self, positions: Numbers) -> Iterator[list[int]]:
        size = self.batch_size
        return (positions[at : at + size].tolist() for at in range(0, len(positions), size))

    def _reader(self, epoch: int) -> Reader:
        return Reader(self.catalog, self._order(epoch), self._positions())

    def _order(self, epoch: int) -> Order:
        self.catalog.check_unchanged()
        return self.catalog.order(self._order_seed(), epoch)


def images(
    path: str | os.PathLike[str],
    *,
    batch_size: int,
    image_size: int = options.IMAGE_SIZE,
    train: bool = True,
    augment: bool | None = None,
    transform: transforms.Transform | None = None,
    split: str | None = None,
    class_of: ClassOf | None = None,
    seed: int | None = None,
    workers: int | str = "auto",
    mean: float | Sequence[float] = options.MEAN,
    std: float | Sequence[float] = options.STD,
    value_range: tuple[int, int] | None = None,
    max_bytes: int | None = None,
    max_pixels: int = options.MAX_PIXELS,
    skip_errors: bool = False,
) -> Images:
    """Batches of (float32 NCHW, int64 labels) from class folders, Parquet shards or tar shards.

    Args:
        path: A folder or one shard. Of `train` and `val` parts, `train` picks one.
        batch_size: Images in a batch; the last may have fewer.
        image_size: The side of the square that each image becomes.
        train: Shuffled, with a random resized crop and flip; or in order, with a centre crop.
        augment: False gives whole images, with no crop or flip, as does a transform by default.
        transform: Called with each PIL image. It returns an image, or the input as floats.
        split: "train" or "val", in place of the one that `train` picks.
        class_of: For folders: gives the class of an image's path, or None to leave it out.
        seed: Fixes order and crops. By default it is drawn from torch's generator at first use.
        workers: Threads that decode: one a core by default. 0 loads on the caller's thread.
            With a transform they are processes, and 0 by default.
        mean: Subtracted from each channel's values of 0 to 255; ImageNet's by default.
        std: What they are then divided by; ImageNet's by default.
        value_range: Black and white in 16-bit grey images; by default found from a sample.
        max_bytes: The memory that the stages may hold; by default a quarter of what is available.
        max_pixels: A larger image is refused before it is decoded.
        skip_errors: Leave out images that cannot be decoded, and count them in `.skipped`.

    The result has a length and `.classes`, and each pass over it is a new epoch.
    """
    one_of("train", train, (True, False))
    one_of("augment", augment, (None, True, False))
    one_of("split", split, (None, "train", "val"))
    options.check_callable("transform", transform)
    options.check_callable("class_of", class_of)
    recipe = replace(
        options.recipe(image_size, mean, std, max_pixels, skip_errors),
        augment=transform is None if augment is None else augment,
        transform=transform,
        levels=options.value_range(value_range),
    )
    checked = (
        whole_number("batch_size", batch_size),
        train,
        None if seed is None else whole_number("seed", seed, 0),
        0 if transform is not None and workers == "auto" else options.workers(workers),
        options.max_bytes(max_bytes),
    )
    splits = open_splits(options.path(path), class_of)
    path, part = os.fspath(path), splits.train
    if split == "val" or (split is None and not train):
        if splits.val is None and (split or splits.is_for_training):
            raise PerfnbError(
                f"{path} has no validation split with labels; give the path of your validation "
                "images, or pass split='train' to evaluate on the training images."
            )
        part = splits.val or part
    if recipe.levels is None:
        levels = bit_depth.levels(path, (splits.train, splits.val), recipe.max_pixels)
        recipe = replace(recipe, levels=levels)
    loader = Images(path, part, recipe, *checked)
    if transform is not None:
        loader.recipe = _fitted_to_transform(loader)
    options.check_fits(min(batch_size, len(part)), loader.recipe)
    return loader


def _fitted_to_transform(loader: Images) -> Decoder:
    """Run the transform on one image. If it returns floats, they become the model's input."""
    recipe, result = loader.recipe, None
    for (item,) in replace(loader, train=False, batch_size=1).encoded(1):
        with suppress(BadImage):  # it is reported when its batch is loaded
            result = recipe.transformed(item, 1)
            break
    if not isinstance(result, np.ndarray):
        return recipe
    unused = {
        "mean": recipe.mean != options.MEAN,
        "std": recipe.std != options.STD,
        "augment": recipe.augment,
        "image_size": recipe.image_size not in (options.IMAGE_SIZE, result.shape[-1]),
    }
    if names := [name for name, is_given in unused.items() if is_given]:
        raise PerfnbError(
            f"transform returns floats, which are used as they are; leave {' and '.join(names)} "
            "out, or have it return a PIL image."
        )
    return replace(recipe, tensor_shape=result.shape, image_size=result.shape[-1])
