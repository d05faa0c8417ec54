"""`train`'s `data` and `val`, as sources of batches."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from perfnb.data.arrays import ArrayBatches, array_batches
from perfnb.data.datasets import is_dataset, loader_for, shape_and_classes
from perfnb.data.images.loader import Images
from perfnb.data.iterables import check_source, length
from perfnb.errors import PerfnbError
from perfnb.options import Options
from perfnb.training import image_inputs

DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Inputs:
    train: Iterable[Any]
    val: Iterable[Any] | None
    classes: int | None = None

    @property
    def loaders(self) -> list[Iterable[Any]]:
        return [self.train] if self.val is None else [self.train, self.val]

    def shape_and_classes(self) -> tuple[tuple[int, ...], int]:
        if isinstance(self.train, Images):
            return self.train.recipe.shape, len(self.train.classes)
        if not isinstance(self.train, ArrayBatches):
            shape, classes = shape_and_classes(self.train)
            return shape, classes
        if self.classes is None:
            raise PerfnbError(
                "Built-in models classify, and these labels are not classes; pass your own "
                "nn.Module and loss."
            )
        return tuple(self.train.inputs.shape[1:]), self.classes


def _stored(source: Any) -> str | Path | None:
    """The name or path that `source` is, if it is one."""
    if isinstance(source, os.PathLike):
        return Path(source)
    return source if isinstance(source, str) else None


def _check_not_a_table(name: str, source: Any) -> None:
    """These can be iterated, but give rows, keys or column names, and not batches."""
    if isinstance(source, Mapping):
        keys = ", ".join(map(repr, list(source)[:4]))
        raise PerfnbError(f"{name} is a dict of {keys}; pass one split, or make a Dataset of it.")
    if hasattr(source, "dtype") or hasattr(source, "dtypes"):
        raise PerfnbError(
            f"{name} is a whole {type(source).__name__}, not batches; wrap its tensors in a "
            f"TensorDataset, or pass list({name}) if each row is a batch."
        )


def open_inputs(options: Options, as_classes: bool, model: Any) -> Inputs:
    data, val = options.data, None if options.val is True else options.val
    batch_size = options.batch_size or DEFAULT_BATCH_SIZE

    def batches(name: str, source: Any, shuffle: bool) -> Iterable[Any]:
        if length(source) == 0:
            raise PerfnbError(f"{name} is empty; check its path, its filters and drop_last.")
        if isinstance(source, Images):
            return image_inputs.adopted(source, options, reports=name == "data")
        _check_not_a_table(name, source)
        if is_dataset(source):  # a worker's batches cannot come from this process's cache
            cached = bool(options.cache) and not options.workers
            source = loader_for(source, batch_size, shuffle, cached)
        if options.workers is None or not isinstance(source, DataLoader):
            check_source(name, source)
        return source

    data_path, val_path = _stored(data), _stored(val)
    of_images = isinstance(data, Images) or image_inputs.is_image_path(data_path)
    if options.augment and not of_images:
        raise PerfnbError("augment applies to image files; augment in your own Dataset.")
    own_val = None
    if val is not None and val is not False and val_path is None:
        own_val = batches("val", val, shuffle=False)
    if of_images:
        wanted = True if val is None else own_val if val_path is None else val_path
        train_images, val_source = image_inputs.opened(data, wanted, options, model)
        return Inputs(train_images, val_source, len(train_images.classes))
    if data_path is not None:
        if image_inputs.is_image_path(val_path):
            raise PerfnbError("val holds image files, and data does not; give two of one kind.")
        held_out = val is None if val_path is None else val_path
        train, split, classes = array_batches(
            data_path, held_out, batch_size, options.image_size, as_classes
        )
        return Inputs(train, split if own_val is None else own_val, classes)
    if val_path is not None:
        raise PerfnbError(
            "val is a name or path, which is normalised like the training file, and data is not "
            "one; pass val as a Dataset or DataLoader too."
        )
    if options.image_size is not None:
        raise PerfnbError("image_size applies to digits and to files; resize in your own Dataset.")
    if options.batch_size is not None and not any(map(is_dataset, (data, val))):
        raise PerfnbError("data is already in batches; leave batch_size out, or pass its Dataset.")
    return Inputs(batches("data", data, shuffle=True), own_val)
