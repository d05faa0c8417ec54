"""Which split a folder or a shard belongs to, going by names alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Below = dict[str, list[str]]
"""By folder, the paths within it."""


def named(name: str) -> str | None:
    """The split whose name this is."""
    return _SPLITS.get(name.lower())


def mentioned(path: str) -> str | None:
    """The last split among its words."""
    return _last(re.findall("[a-z]+", path.lower()))


def _last(names: Sequence[str]) -> str | None:
    return next(filter(None, map(named, reversed(names))), None)


def by_folder(paths: Iterable[str]) -> Below:
    below: Below = {}
    for folder, slash, rest in (path.partition("/") for path in paths):
        if slash:
            below.setdefault(folder, []).append(rest)
    return below


def is_nested(paths: Sequence[str]) -> bool:
    return sum("/" in path for path in paths) > len(paths) / 2


def split_folders(below: Below) -> dict[str, tuple[str, list[str]]]:
    """By split, its folder and the paths within that. Empty if the folders are classes."""
    # A folder named train that holds images itself is a class, of locomotives.
    nested = {name: _unwrapped(name, paths) for name, paths in below.items() if is_nested(paths)}
    exact = {split: found for name, found in nested.items() if (split := named(name))}
    loose = {split: found for name, found in nested.items() if (split := mentioned(name))} | exact
    if "train" in exact or (exact and all(map(named, below))):
        return loose
    # bullet_train and test_tube are classes, unless they hold the same ones.
    classes = {split: by_folder(paths).keys() for split, (_, paths) in loose.items()}
    trained = classes.pop("train", set[str]())
    return loose if any(len(others & trained) > 1 for others in classes.values()) else {}


def _unwrapped(folder: str, paths: list[str]) -> tuple[str, list[str]]:
    """An archive of train/, unpacked into train/, leaves train/train/."""
    (inner, rest), *others = by_folder(paths).items()
    if not others and is_nested(rest) and mentioned(inner) == mentioned(folder) is not None:
        return f"{folder}/{inner}", rest
    return folder, paths


def split_shards(shards: Sequence[str]) -> dict[str | None, list[str]]:
    """By split; under None are those that name none, unless they are all there is to train on."""
    folders = [_last(path.split("/")[:-1]) for path in shards]
    files = {mentioned(path.rpartition("/")[2]) for path in shards}
    # train/dev-board-0.tar is for training, but train/val-0.tar beside train/train-0.tar is not.
    by_folders = len(set(folders) - {None}) > 1 or "train" not in files
    found: dict[str | None, list[str]] = {}
    for path, folder in zip(shards, folders, strict=True):
        found.setdefault(folder if folder and by_folders else mentioned(path), []).append(path)
    if "train" not in found and None in found:
        found["train"] = found.pop(None)
    return found
