"""Turns `train`'s `data` and `val` into loaders, when they are image paths or `perfnb.images`."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perfnb.data.array_files import has_idx_files
from perfnb.data.arrays import split_rows
from perfnb.data.images import bit_depth, class_names, discovery
from perfnb.data.images import options as image_options
from perfnb.data.images.catalog import Catalog
from perfnb.data.images.loader import Images, Progress
from perfnb.data.user_messages import warn
from perfnb.errors import PerfnbError
from perfnb.options import Options
from perfnb.training.normalisation import Stated, stated

BATCH_SIZE = 32


def is_image_path(source: str | Path | None) -> bool:
    if source is None or source == "digits":
        return False
    path = Path(source).expanduser()
    return path.exists() and not has_idx_files(path) and discovery.holds_images(path)


def opened(data: Any, val: Any, options: Options, model: Any = None) -> tuple[Images, Any]:
    """Return both loaders. `val` is None, True for the path's own split, a path, or batches."""
    if isinstance(val, str | Path) and not isinstance(data, Images) and _is_same(data, val):
        val = True
    part = _validation_images(val) if isinstance(val, str | Path) else None
    if isinstance(data, Images):
        _check_own(data, part is not None, options)
        _warn_of_other_normalisation(data, model)
        train = data
    else:
        splits = discovery.open_splits(data, with_val=val is True)
        path, whole = os.fspath(data), splits.train
        if val is True and not (part := splits.val):
            whole, part = map(whole.take, split_rows(path, len(whole), "image"))
        train = _loader(path, whole, part, options, stated(model))
    train = adopted(train, options, reports=True)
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
    splits = discovery.open_splits(path)
    return splits.val or splits.train


def _loader(
    path: str, part: Catalog, val: Catalog | None, options: Options, own: Stated | None
) -> Images:
    recipe = image_options.recipe(options.image_size or image_options.IMAGE_SIZE)
    levels = bit_depth.levels(path, (part, val), recipe.max_pixels)
    recipe = replace(recipe, augment=options.augment, levels=levels)
    if own is not None:
        recipe = replace(recipe, mean=own.mean, std=own.std)
    sizes = image_options.workers("auto"), image_options.max_bytes(None)
    batch_size = options.batch_size or BATCH_SIZE
    image_options.check_fits(min(batch_size, len(part)), recipe)
    source = None if own is None else own.source
    return Images(path, part, recipe, batch_size, True, None, *sizes, stated_by=source)


def _check_own(data: Images, has_val_path: bool, options: Options) -> None:
    for name, given, own in (
        ("batch_size", options.batch_size, data.batch_size),
        ("image_size", options.image_size, data.recipe.image_size),
        ("augment", options.augment or None, data.train and data.recipe.augment),
    ):
        if given not in (None, own):
            raise PerfnbError(f"data has its own {name}; give it to perfnb.images alone.")
    if has_val_path and data.recipe.transform is not None:
        raise PerfnbError(
            "data has a transform, which may not suit validation; pass "
            "val=perfnb.images(path, train=False, transform=...)."
        )


def _warn_of_other_normalisation(data: Images, model: Any) -> None:
    """Warn if the loader has the default ImageNet mean and std, and the model states others."""
    recipe = data.recipe
    if recipe.tensor_shape or (recipe.mean, recipe.std) != (image_options.MEAN, image_options.STD):
        return
    with suppress(PerfnbError):  # the model is ambiguous, so the loader's values stand
        if (own := stated(model)) and not np.allclose(own[:2], (recipe.mean, recipe.std)):
            warn(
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


def adopted(loader: Images, options: Options, reports: bool) -> Images:
    """A copy that loads as `options` say. The user's own still counts epochs and skipped files."""
    own = replace(loader, reports=reports)
    if options.plain:
        own.recipe, own.workers = replace(own.recipe, stock=True), 0
    if options.workers is not None:
        own.workers = image_options.workers(options.workers)
    if own.given_seed is None and options.seed is not None:
        own.given_seed, own.progress = options.seed, Progress(skipped=own.progress.skipped)
    return own
