"""`train`'s `data` and `val`, where they are image files or loaders of them."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perfnb.data.arrays import HELD_OUT
from perfnb.data.files import has_idx_files
from perfnb.data.images import layout, options
from perfnb.data.images.catalog import Catalog
from perfnb.data.images.epochs import Progress
from perfnb.data.images.loader import Images
from perfnb.errors import PerfnbError
from perfnb.training.settings import Settings

BATCH_SIZE = 32


def is_image_path(source: str | Path | None) -> bool:
    if source is None or source == "digits":
        return False
    path = Path(source).expanduser()
    return path.exists() and not has_idx_files(path) and layout.holds_images(path)


def opened(data: Any, val: Any, settings: Settings, model: Any = None) -> tuple[Images, Any]:
    """`val` is None for none, True for the path's own part, another path, or batches."""
    if isinstance(data, Images):
        for name, own in (("batch_size", data.batch_size), ("image_size", data.recipe.image_size)):
            if getattr(settings, name) not in (None, own):
                raise PerfnbError(f"data has its own {name}; give it to perfnb.images alone.")
        train, part = data, None
    else:
        splits = layout.open_splits(data)
        recipe = options.recipe(settings.image_size or options.IMAGE_SIZE)
        sizes = options.workers("auto"), options.max_bytes(None)
        batch_size = settings.batch_size or BATCH_SIZE
        options.check_fits(min(batch_size, len(splits.train)), recipe)
        train = Images(os.fspath(data), splits.train, recipe, batch_size, True, None, *sizes)
        part = splits.val if val is True else None
        if val is True and part is None:
            train.catalog, part = _split(train.path, train.catalog)
    if isinstance(val, str | Path):
        if not is_image_path(val):
            raise PerfnbError(f"val is {val}, which holds no images; give a path like data's.")
        splits = layout.open_splits(val)
        part = splits.val or splits.train
    train = adopted(train, settings, reports=True)
    if part is not None:
        path = train.path if val is True else os.fspath(val)
        val = replace(train, path=path, catalog=part, train=False, progress=Progress())
        val.reports = False
    if isinstance(val, Images):
        return _alike(train, val)
    return train, None if val is True else val


def adopted(loader: Images, settings: Settings, reports: bool) -> Images:
    """A copy that loads as `settings` say. The user's own still counts epochs and skipped files."""
    own = replace(loader, reports=reports)
    if settings.plain:
        own.recipe, own.workers = replace(own.recipe, stock=True), 0
    if settings.workers is not None:
        own.workers = options.workers(settings.workers)
    if own.given_seed is None and settings.seed is not None:
        own.given_seed, own.progress = settings.seed, Progress(skipped=own.progress.skipped)
    return own


def _split(path: str, whole: Catalog) -> tuple[Catalog, Catalog]:
    """The same split in every run, whatever its seed, so that runs can be compared."""
    if len(whole) < 2:
        raise PerfnbError(f"{path} has one image, too few to hold any out; pass val=False.")
    order = np.random.RandomState(0).permutation(len(whole))
    cut = max(1, round(HELD_OUT * len(whole)))
    return whole.take(order[cut:]), whole.take(order[:cut])


def _alike(train: Images, val: Images) -> tuple[Images, Images]:
    """With one list of classes, so that a class missing from either shifts no label."""
    if not set(train.classes) & set(val.classes):
        raise PerfnbError(
            f"{val.path} has none of the classes of {train.path}, such as {train.classes[0]!r}; "
            "name them alike."
        )
    classes = layout.joined(train.classes, val.classes)
    train.catalog, val.catalog = (loader.catalog.with_classes(classes) for loader in (train, val))
    return train, val
