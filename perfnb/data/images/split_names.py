"""Infers from names which split a folder or a shard belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HELD_OUT = ("val", "test")
_PART = re.compile(r"-\d+-of-\d+[^/]*$")

Below = dict[str, list[str]]
"""The relative paths inside each folder."""


def named(name: str) -> str | None:
    """Return the split that `name` stands for, such as "val" for "Validation"."""
    return _SPLITS.get(name.lower())


def mentioned(path: str) -> str | None:
    """Return the last split that a word in `path` names."""
    return _last(_words(path))


def _words(path: str) -> list[str]:
    return re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path)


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


def of_folder(name: str) -> str | None:
    """As `mentioned`, but train_val is for training."""
    splits = [named(word) for word in _words(name)]
    return "train" if "train" in splits and "val" in splits else mentioned(name)


def are_splits(below: Below) -> bool:
    """Whether the folders are splits, and not classes named train, bullet_train or test_tube."""
    splits = {name: of_folder(name) for name in below}
    kinds = set(splits.values())
    nested = [name for name in below if splits[name] and is_nested(below[name])]
    if "train" in map(named, nested) or (len(below) > 1 and all(map(named, below))):
        return True
    if None not in kinds and "train" in kinds and len(kinds) > 1:
        return True
    classes = {name: by_folder(_unwrapped(name, below[name])[1]).keys() for name in nested}
    trained = {one for name in nested if splits[name] == "train" for one in classes[name]}
    return any(len(classes[name] & trained) > 1 for name in nested if splits[name] in _HELD_OUT)


def split_folders(below: Below) -> dict[str, Below]:
    """Group the folders by split. Two join one split only if they have no class in common."""
    found: dict[str, Below] = {}
    for name in sorted(below, key=lambda name: (name.lower() != "train", not named(name))):
        if (split := of_folder(name)) and is_nested(below[name]):
            folder, paths = _unwrapped(name, below[name])
            others = found.setdefault(split, {})
            known = {one for theirs in others.values() for one in by_folder(theirs)}
            if not any(map(named, others)) and known.isdisjoint(by_folder(paths)):
                others[folder] = paths
    return found


def _unwrapped(folder: str, paths: list[str]) -> tuple[str, list[str]]:
    """Skip a wrapper folder, as in the train/train/ that unpacking an archive leaves."""
    (inner, rest), *others = by_folder(paths).items()
    if not others and is_nested(rest) and is_no_class(inner):
        return f"{folder}/{inner}", rest
    return folder, paths


def subject(name: str) -> str:
    """Return the lower-case letters of `name` without split words, or "" if it is not ASCII."""
    return "".join(word for word in _words(name) if not named(word)).lower() * name.isascii()


def is_container(name: str) -> bool:
    """Whether `name` is a generic name for a folder of images, such as JPEGImages."""
    is_numbered = re.fullmatch(r"im(g|age)[\W_]*\d+", name.lower())  # a class in some data sets
    return not is_numbered and bool(re.fullmatch("(jpe?g)?im(g|age)s?(tr|ts)?", subject(name)))


def is_no_class(name: str) -> bool:
    return is_container(name) or mentioned(name) is not None


def split_shards(shards: Sequence[str]) -> dict[str | None, list[str]]:
    """Group shards by split. Unnamed ones go under None, or under "train" if that is empty."""
    folders = [_last(path.split("/")[:-1]) for path in shards]
    files = {mentioned(path.rpartition("/")[2]) for path in shards}
    # train/dev-board-0.tar is for training, but train/val-0.tar beside train/train-0.tar is not.
    by_folders = len(set(folders) - {None}) > 1 or "train" not in files
    found: dict[str | None, list[str]] = {}
    for path, folder in zip(shards, folders, strict=True):
        found.setdefault(folder if folder and by_folders else mentioned(path), []).append(path)
    for paths in [paths for split, paths in found.items() if split]:
        # Hugging Face's train_mini-00000-of-00001 is a split of its own, beside train.
        names = {
            path: _PART.sub("", path.rpartition("/")[2]) for path in paths if _PART.search(path)
        }
        if any(map(named, names.values())):
            for path in (path for path, name in names.items() if not named(name)):
                paths.remove(path)
                found.setdefault(None, []).append(path)
    if "train" not in found and None in found:
        found["train"] = found.pop(None)
    return found
