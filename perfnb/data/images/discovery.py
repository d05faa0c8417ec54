"""Detects a path's format (folders, Parquet or tar), and its training and validation splits."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from perfnb.data.images import class_names, folder_labels, split_names, tars
from perfnb.data.images.catalog import Catalog, stamp
from perfnb.data.images.codecs import SUFFIXES
from perfnb.data.images.folder_labels import ClassOf
from perfnb.data.images.image_files import Folder, image_files, is_hidden, walk
from perfnb.data.user_messages import warn
from perfnb.errors import PerfnbError, listed

_SHARDS = (".parquet", *tars.ENDINGS)

Parts = dict[str, Callable[[], Catalog]]
"""A function that opens each split, by name. The name is "" if the path has no splits."""


@dataclass(frozen=True)
class Splits:
    train: Catalog
    """The training split, or else all that the path holds."""
    val: Catalog | None
    """The validation split, or else a labelled test split. It has the classes of `train`."""
    is_for_training: bool
    """Whether a name below the path says that `train` is a training split."""


def is_shard(path: str) -> bool:
    return path.lower().endswith(_SHARDS)


def is_image(path: str) -> bool:
    return path.rpartition(".")[2].lower() in SUFFIXES


def holds_images(path: Path) -> bool:
    if not path.is_dir():
        return is_shard(path.name)
    return any(is_image(p) or is_shard(p) for p in walk(str(path)))


def open_splits(
    path: str | os.PathLike[str], class_of: ClassOf | None = None, with_val: bool = True
) -> Splits:
    root = Path(path).expanduser().absolute()
    parts = _parts(root, class_of)
    first = next(name for name in ("train", "", "val", "test") if name in parts)
    train = parts[first]()
    if not train:
        raise PerfnbError(
            f"{root} has no labelled images; give a folder with a subfolder for each class, "
            "Parquet shards with image and label, or tar shards with x.cls beside each x.jpg."
        )
    if train.has_text_labels:
        class_names.check_text(root, train)
    if class_of is None and (train.has_text_labels or isinstance(train.store, Folder)):
        class_names.check_spelling(root, train.classes)
    _warn_of_unlabelled(root, train)
    if first in ("val", "test"):
        return Splits(train, None, False)
    if class_of is None:
        train = _numbered_like_training(root, train)
    val = _held_out(root, parts, train.classes) if with_val else None
    is_for_training = first == "train" and root.is_dir() and split_names.named(root.name) is None
    return Splits(train, val, is_for_training)


def _held_out(root: Path, parts: Parts, classes: list[str]) -> Catalog | None:
    for name in filter(parts.__contains__, ("val", "test")):
        val = parts[name]()
        # Competitions publish a split without labels, or in one folder that is no class.
        has_classes = not all(map(split_names.is_no_class, val.classes))
        if val and (class_names.share_any(val.classes, classes) or (has_classes and name == "val")):
            where = f"The {name} split of {root}"
            val = class_names.numbered_by(classes, val, where, "its training split")
            _warn_of_unlabelled(root, val)
            return val
        if name == "val" or (val and len(val.classes) > 1):
            warn(
                f"The {name} split of {root} has none of the training classes, such as "
                f"{classes[0]!r}, and is left out."
            )
    return None


def _numbered_like_training(root: Path, part: Catalog) -> Catalog:
    """Number data/val by the classes of data/train, so that a missing class shifts no labels."""
    if split_names.named(root.name) not in ("val", "test") or not isinstance(part.store, Folder):
        return part
    for train in sorted(root.parent.iterdir()):
        if split_names.named(train.name) == "train" and train.is_dir():
            tops = (top for top in train.iterdir() if top.is_dir() and not is_hidden(top.name))
            names = (top.name for top in tops if any(map(is_image, walk(str(top)))))
            classes = sorted({unicodedata.normalize("NFC", name) for name in names})
            if class_names.share_any(part.classes, classes):
                return class_names.numbered_by(classes, part, root, train)
    return part


def _warn_of_unlabelled(root: Path, part: Catalog) -> None:
    if missing := len(part.labels) - len(part):
        warn(
            f"{missing:,} of {len(part.labels):,} images in {root} have no label, and are left out."
        )


def _warn_of_others(root: Path, names: list[str], why: str) -> None:
    if names:
        warn(f"Left out of {root}, since {why}: {listed(names, 1)}.")


def _parts(root: Path, class_of: ClassOf | None) -> Parts:
    if not root.exists():
        raise PerfnbError(f"There is no file or folder {root}; give the path of your images.")
    if not root.is_dir():
        if not is_shard(root.name):
            raise PerfnbError(f"{root} is no folder, Parquet file or tar file; give one of those.")
        return _shard_parts(root.parent, [root.name], class_of)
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
        return _shard_parts(root, shards, class_of)
    _warn_of_others(root, parquet, "its folders are taken for classes")
    images = folder_labels.without_annotations(images) if class_of is None else images
    return _folder_parts(root, images, class_of)


def _folder_parts(root: Path, images: list[str], class_of: ClassOf | None) -> Parts:
    below = split_names.by_folder(images)
    if (
        len(below) == 1
        and split_names.is_nested(*below.values())
        and not split_names.are_splits(below)
    ):
        return _folder_parts(root.joinpath(*below), below.popitem()[1], class_of)  # a wrapper
    if not split_names.are_splits(below):
        inner = [top for top in below if split_names.is_container(top)]
        if class_of is None and len(inner) == 1 and split_names.is_nested(below[inner[0]]):
            parts = _folder_parts(root / inner[0], below.pop(inner[0]), class_of)
            _warn_of_others(root, list(below), f"the classes are in {inner[0]}")
            return parts
        return {"": partial(_folders, root, {"": images}, class_of, True)}
    splits = split_names.split_folders(below)
    if not splits or ("train" not in splits and "train" in map(split_names.of_folder, below)):
        flat = [name for name in below if not split_names.is_nested(below[name])]
        raise PerfnbError(
            f"{root} has images directly in {' and '.join(flat)}; put them in a subfolder for "
            "each class."
        )
    used = {folder.partition("/")[0] for folders in splits.values() for folder in folders}
    for name in below.keys() - used:
        if not split_names.is_nested(below[name]) and split_names.of_folder(name) == "test":
            used.add(name)  # published without labels
    why = "each split is one folder of class folders"
    _warn_of_others(root, [name for name in below if name not in used], why)
    return {
        split: partial(_folders, root, folders, class_of, split == "train" or "train" not in splits)
        for split, folders in splits.items()
    }


def _folders(
    root: Path, below: split_names.Below, class_of: ClassOf | None, checks: bool
) -> Catalog:
    """Build one catalog from several folders of `root`. The folder "" is `root` itself."""
    paths, labels = list[str](), list[str]()
    for folder, inner in below.items():
        paths += (f"{folder}/{path}".lstrip("/") for path in inner)
        labels += folder_labels.labels(root / folder, inner, class_of, checks)
    return image_files(str(root), paths, labels)


def _shard_parts(root: Path, shards: Sequence[str], class_of: ClassOf | None) -> Parts:
    if class_of is not None:
        raise PerfnbError(f"{root} holds shards, which have their own labels; leave class_of out.")
    by_split = split_names.split_shards(shards)
    _warn_of_others(root, by_split.get(None, []), "the other shards make up its splits")
    firsts = [
        p for p in by_split.get("train", ()) if re.search(r"(^|/)train-0+-of-|train/0+\.parquet", p)
    ]
    if len(firsts) > 1:
        raise PerfnbError(
            f"{root} holds more than one data set ({firsts[0]}, {firsts[1]}); give the folder "
            "of one."
        )
    if not any(map(split_names.mentioned, shards)):
        by_split = {"": list(shards)}
    return {
        split: partial(_shards, [str(root / p) for p in paths])
        for split, paths in by_split.items()
        if split is not None
    }


def _shards(paths: list[str]) -> Catalog:
    stamps = {path: stamp(path) for path in paths}  # before they are read
    if paths[0].lower().endswith(".parquet"):
        from perfnb.data.images.parquet import parquet_shards

        return replace(parquet_shards(paths), stamps=stamps)
    return replace(tars.tar_shards(paths), stamps=stamps)
