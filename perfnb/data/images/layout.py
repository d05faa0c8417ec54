"""Tells what a path holds, and which of it is for training and which for validation."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from perfnb.data.images import naming, tars
from perfnb.data.images.catalog import Catalog, stamp
from perfnb.data.images.codecs import SUFFIXES
from perfnb.data.images.folders import class_folders, walk
from perfnb.errors import PerfnbError

_SHARDS = (".parquet", *tars.ENDINGS)

Parts = dict[str, Callable[[], Catalog]]
"""By split. Shards are opened only when they are wanted."""


@dataclass(frozen=True)
class Splits:
    train: Catalog
    val: Catalog | None
    """With the same classes. The validation split, or else a test split that has labels."""


def is_shard(path: str) -> bool:
    return path.lower().endswith(_SHARDS)


def is_image(path: str) -> bool:
    return path.rpartition(".")[2].lower() in SUFFIXES


def holds_images(path: Path) -> bool:
    return (
        any(is_image(p) or is_shard(p) for p in walk(str(path)))
        if path.is_dir()
        else is_shard(path.name)
    )


def open_splits(path: str | os.PathLike[str]) -> Splits:
    root = Path(path).expanduser().absolute()
    parts = _parts(root)
    train = parts.pop(next(name for name in ("train", "val", "test") if name in parts))()
    if not train:
        raise PerfnbError(
            f"{root} has no labelled images; give a folder with a subfolder for each class, "
            "Parquet shards with image and label, or tar shards with x.cls beside each x.jpg."
        )
    if train.has_text_labels and len(train.classes) > max(1000, len(train) // 2):
        raise PerfnbError(
            f"{root} has {len(train.classes):,} different labels for {len(train):,} images, which "
            "look like captions; give each image a class, or use your own Dataset."
        )
    _warn_of_unlabelled(root, train)
    if len(train.classes) == 1 and naming.is_no_class(train.classes[0]):
        _warn(f"{root} has only the class {train.classes[0]!r}, so every label is 0.")
    for name in filter(parts.__contains__, ("val", "test")):
        val = parts[name]()
        if val and set(val.classes) & set(train.classes):
            _warn_of_unlabelled(root, val)
            classes = joined(train.classes, val.classes)
            return Splits(train.with_classes(classes), val.with_classes(classes))
        # Competitions publish a test split without labels, or in one folder that is no class.
        if name == "val" or (val and len(val.classes) > 1):
            _warn(
                f"The {name} split of {root} has none of the training classes, such as "
                f"{train.classes[0]!r}, and is left out."
            )
    return Splits(train, None)


def joined(first: list[str], second: list[str]) -> list[str]:
    """Classes that only the second has go last, so that no label of the first shifts."""
    known = set(first)
    return first + [name for name in second if name not in known]


def _warn_of_unlabelled(root: Path, part: Catalog) -> None:
    if missing := len(part.labels) - len(part):
        _warn(
            f"{missing:,} of {len(part.labels):,} images in {root} have no label, and are left out."
        )


def _warn_of_others(root: Path, names: list[str], why: str) -> None:
    if names:
        more = f" and {len(names) - 1:,} more" * (len(names) > 1)
        _warn(f"Left out of {root}, since {why}: {names[0]}{more}.")


def _warn(message: str) -> None:
    """At the first line outside perfnb."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("perfnb."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _parts(root: Path) -> Parts:
    if not root.exists():
        raise PerfnbError(f"There is no file or folder {root}; give the path of your images.")
    if not root.is_dir():
        if not is_shard(root.name):
            raise PerfnbError(f"{root} is no folder, Parquet file or tar file; give one of those.")
        return _shard_parts(root.parent, [root.name])
    files = list(walk(str(root)))
    images = [path for path in files if is_image(path)]
    shards = [path for path in files if is_shard(path)]
    # img2dataset writes a Parquet file of addresses beside each tar.
    stems = {path.removesuffix(".tar") for path in shards if path.endswith(".tar")}
    parquet = [p for p in shards if p.lower().endswith(".parquet") and p[:-8] not in stems]
    shards = parquet or [path for path in shards if path.lower().endswith(tars.ENDINGS)]
    # Class folders often lie beside their archive, and shards beside pictures for their README.
    has_classes = len({path.rpartition("/")[0] for path in images} - {""}) > 1
    if shards and (not has_classes or any(re.search(r"train-\d{4}", path) for path in shards)):
        return _shard_parts(root, shards)
    _warn_of_others(root, parquet, "its folders are taken for classes")
    return _folder_parts(root, images)


def _folder_parts(root: Path, images: list[str]) -> Parts:
    below = naming.by_folder(images)
    if len(below) == 1 and naming.is_nested(*below.values()):  # the folder of an unpacked archive
        return _folder_parts(root.joinpath(*below), *below.values())
    if not naming.are_splits(below):
        inner = [naming.by_folder(paths).keys() for paths in below.values()]
        if len(inner) > 1 and len(set.intersection(*map(set, inner))) > 1:
            _warn(
                f"The top folders of {root}, such as {min(below)}, are taken for classes, though "
                "all hold the same folders. If they are splits, name them train and val."
            )
        return {"train": partial(class_folders, str(root), {"": images})}
    splits = naming.split_folders(below)
    if not splits or ("train" not in splits and "train" in map(naming.of_folder, below)):
        flat = [name for name in below if not naming.is_nested(below[name])]
        raise PerfnbError(
            f"{root} has images directly in {' and '.join(flat)}; put them in a subfolder for "
            "each class."
        )
    used = {folder.partition("/")[0] for folders in splits.values() for folder in folders}
    for name in below.keys() - used:
        if not naming.is_nested(below[name]) and naming.of_folder(name) == "test":
            used.add(name)  # published without labels
    why = "each split is one folder of class folders"
    _warn_of_others(root, [name for name in below if name not in used], why)
    return {split: partial(class_folders, str(root), folders) for split, folders in splits.items()}


def _shard_parts(root: Path, shards: Sequence[str]) -> Parts:
    by_split = naming.split_shards(shards)
    _warn_of_others(root, by_split.get(None, []), "the other shards make up its splits")
    firsts = [
        p for p in by_split.get("train", ()) if re.search(r"(^|/)train-0+-of-|train/0+\.parquet", p)
    ]
    if len(firsts) > 1:
        raise PerfnbError(
            f"{root} holds more than one data set ({firsts[0]}, {firsts[1]}); give the folder "
            "of one."
        )
    return {
        split: partial(_shards, [str(root / p) for p in paths])
        for split, paths in by_split.items()
        if split
    }


def _shards(paths: list[str]) -> Catalog:
    stamps = {path: stamp(path) for path in paths}  # before they are read
    if paths[0].lower().endswith(".parquet"):
        from perfnb.data.images.parquet import parquet_shards

        return replace(parquet_shards(paths), stamps=stamps)
    return replace(tars.tar_shards(paths), stamps=stamps)
