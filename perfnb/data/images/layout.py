"""Tells what a path holds, and which of it is for training and which for validation."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfnb.data.images import tars
from perfnb.data.images.catalog import Catalog
from perfnb.data.images.codecs import SUFFIXES
from perfnb.data.images.folders import class_folders, walk
from perfnb.errors import PerfnbError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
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
    _warn_of_unlabelled(root, train)
    for name in ("val", "test"):
        # Competitions publish these without labels, or in one folder that is no class.
        if name in parts and (val := parts[name]()) and set(val.classes) & set(train.classes):
            _warn_of_unlabelled(root, val)
            classes = joined(train.classes, val.classes)
            return Splits(train.with_classes(classes), val.with_classes(classes))
    return Splits(train, None)


def joined(first: list[str], second: list[str]) -> list[str]:
    """Classes that only the second has go last, so that no label of the first shifts."""
    known = set(first)
    return first + [name for name in second if name not in known]


def _warn_of_unlabelled(root: Path, part: Catalog) -> None:
    if missing := len(part.labels) - len(part):
        warnings.warn(
            f"{missing:,} of {len(part.labels):,} images in {root} have no label, and "
            "are left out.",
            stacklevel=4,
        )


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
    # Class folders often lie beside their archive, and shards beside a picture for their README.
    if shards and len({path.rpartition("/")[0] for path in images} - {""}) < 2:
        return _shard_parts(root, [p for p in shards if p.lower().endswith(".parquet")] or shards)
    return _folder_parts(root, images)


def _folder_parts(root: Path, images: list[str]) -> Parts:
    below: dict[str, list[str]] = {}
    for folder, slash, rest in (path.partition("/") for path in images):
        if slash:
            below.setdefault(folder, []).append(rest)
    # A folder named train that holds images itself is a class, of locomotives.
    nested = [
        name for name, paths in below.items() if sum("/" in p for p in paths) > len(paths) / 2
    ]
    splits = {_SPLITS[name.lower()]: name for name in nested if name.lower() in _SPLITS}
    if "train" in splits or (splits and all(name.lower() in _SPLITS for name in below)):
        return {
            split: lambda name=name: class_folders(str(root / name), below[name])  # type: ignore[misc]
            for split, name in splits.items()
        }
    if len(below) == 1 and nested:  # the folder that an archive unpacks into
        return _folder_parts(root / nested[0], below[nested[0]])
    if len(below) > 1 and all(name.lower() in _SPLITS for name in below):
        raise PerfnbError(
            f"{root} has images directly in {' and '.join(below)}; put them in a subfolder for "
            "each class."
        )
    return {"train": lambda: class_folders(str(root), images)}


def _shard_parts(root: Path, shards: Sequence[str]) -> Parts:
    by_split: dict[str, list[str]] = {}
    for path in shards:
        words = reversed(re.findall("[a-z]+", path.lower()))
        by_split.setdefault(next((_SPLITS[w] for w in words if w in _SPLITS), ""), []).append(path)
    if unnamed := by_split.pop("", None):
        by_split.setdefault("train", unnamed)
    firsts = [p for p in by_split.get("train", ()) if re.search(r"(^|/)train-0+-of-", p)]
    if len(firsts) > 1:
        raise PerfnbError(
            f"{root} holds more than one data set ({firsts[0]}, {firsts[1]}); give the folder "
            "of one."
        )
    return {
        split: lambda paths=paths: _shards([str(root / p) for p in paths])  # type: ignore[misc]
        for split, paths in by_split.items()
    }


def _shards(paths: list[str]) -> Catalog:
    if paths[0].lower().endswith(".parquet"):
        from perfnb.data.images.parquet import parquet_shards

        return parquet_shards(paths)
    return tars.tar_shards(paths)
