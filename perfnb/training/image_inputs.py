"""`train`'s `data` and `val`, where they are image files or loaders of them."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perfnb.data.arrays import HELD_OUT
from perfnb.data.files import has_idx_files
from perfnb.data.images import bit_depth, class_names, layout, options
from perfnb.data.images.catalog import Catalog
from perfnb.data.images.epochs import Progress
from perfnb.data.images.loader import Images
from perfnb.errors import PerfnbError
from perfnb.training.normalisation import Stated, stated
from perfnb.training.settings import Settings

BATCH_SIZE = 32


def is_image_path(source: str | Path | None) -> bool:
    if source is None or source == "digits":
        return False
    path = Path(source).expanduser()
    return path.exists() and not has_idx_files(path) and layout.holds_images(path)


def opened(data: Any, val: Any, settings: Settings, model: Any = None) -> tuple[Images, Any]:
    """`val` is None for none, True for the path's own part, another path, or batches."""
    if isinstance(val, str | Path) and not isinstance(data, Images) and _is_same(data, val):
        val = True
    part = _validation_images(val) if isinstance(val, str | Path) else None
    if isinstance(data, Images):
        _check_own(data, part is not None, settings)
        _warn_of_other_normalisation(data, model)
        train = data
    else:
        splits = layout.open_splits(data, with_val=val is True)
        path, whole = os.fspath(data), splits.train
        if val is True:
            whole, part = (whole, splits.val) if splits.val else _split(path, whole)
        train = _loader(path, whole, part, settings, stated(model))
    train = adopted(train, settings, reports=True)
    is_held_out = val is True
    if part is not None:
        path = train.path if is_held_out else os.fspath(val)
        val = replace(train, path=path, catalog=part, train=False, progress=Progress())
        val.reports = False
    if not isinstance(val, Images):
        return train, None if is_held_out else val
    if not is_held_out:
        _check_pair(train, val)
        val.catalog = class_names.numbered_by(train.classes, val.catalog, val.path, train.path)
    return train, val


def _is_same(one: str | Path, other: str | Path) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _validation_images(path: str | Path) -> Catalog:
    if not is_image_path(path):
        raise PerfnbError(f"val is {path}, which holds no images; give a path like data's.")
    splits = layout.open_splits(path)
    return splits.val or splits.train


def _loader(
    path: str, part: Catalog, val: Catalog | None, settings: Settings, own: Stated | None
) -> Images:
    recipe = options.recipe(settings.image_size or options.IMAGE_SIZE)
    levels = bit_depth.levels(path, (part, val), recipe.max_pixels)
    recipe = replace(recipe, augment=settings.augment, levels=levels)
    if own is not None:
        recipe = replace(recipe, mean=own.mean, std=own.std)
    sizes = options.workers("auto"), options.max_bytes(None)
    batch_size = settings.batch_size or BATCH_SIZE
    options.check_fits(min(batch_size, len(part)), recipe)
    source = None if own is None else own.source
    return Images(path, part, recipe, batch_size, True, None, *sizes, stated_by=source)


def _check_own(data: Images, has_val_path: bool, settings: Settings) -> None:
    for name, given, own in (
        ("batch_size", settings.batch_size, data.batch_size),
        ("image_size", settings.image_size, data.recipe.image_size),
        ("augment", settings.augment or None, data.train and data.recipe.augment),
    ):
        if given not in (None, own):
            raise PerfnbError(f"data has its own {name}; give it to perfnb.images alone.")
    if has_val_path and data.recipe.transform is not None:
        raise PerfnbError(
            "data has a transform, which may not suit validation; pass "
            "val=perfnb.images(path, train=False, transform=...)."
        )


def _warn_of_other_normalisation(data: Images, model: Any) -> None:
    """A loader keeps its settings, but ImageNet's numbers may only be its default."""
    recipe = data.recipe
    if recipe.tensor_shape or (recipe.mean, recipe.std) != (options.MEAN, options.STD):
        return
    with suppress(PerfnbError):  # the model is unclear, and the loader settles it
        if (own := stated(model)) and not np.allclose(own[:2], (recipe.mean, recipe.std)):
            layout.warn(
                f"data uses ImageNet's mean and std, but the model states others. "
                f"To use those, give perfnb.images {_keywords(own.mean, own.std)}."
            )


def _keywords(mean: tuple[float, ...], std: tuple[float, ...]) -> str:
    return f"mean={np.round(mean, 4).tolist()}, std={np.round(std, 4).tolist()}"


def _check_pair(train: Images, val: Images) -> None:
    if train.catalog.overlaps(val.catalog):
        raise PerfnbError(
            f"val has the images that are trained on ({val.path}); give it others, or give data "
            "as a path and leave val out, which holds out a fifth."
        )
    ours, theirs = [(loader.recipe.mean, loader.recipe.std) for loader in (train, val)]
    if train.stated_by and not val.recipe.tensor_shape and not np.allclose(ours, theirs, 1e-3):
        raise PerfnbError(
            "data is normalised as the model states, and val is not; give val as a path, or give "
            f"its loader {_keywords(*ours)}."
        )
    one, other = train.recipe.levels, val.recipe.levels
    if one and other and one[:2] != other[:2]:
        raise PerfnbError(
            f"The 16-bit images of data are scaled from {one[:2]}, and those of val from "
            f"{other[:2]}; give both loaders the same value_range."
        )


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
