"""Derives class labels from folder names, and refuses a tree in which they are ambiguous."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from perfnb.data.images import split_names
from perfnb.data.images.split_names import Below
from perfnb.errors import PerfnbError

ClassOf = Callable[[PurePosixPath], object]
"""The user's rule, from an image's path to its class."""

_ANNOTATIONS = re.compile(
    r"(masks?|labels?|annotations?|annos?|segs?|segmentations?|segmentation(class|object)|trimaps?"
    r"|gts?|groundtruths?|depths?|targets?|outputs?)(tr|ts)?"
)
_SOURCES = ("input", "inputs", "source", "rgb")
_MASK_FILE = re.compile(r"(.+)[_.-](?:mask|seg|segmentation|gt)(?:_\d+)?\.\w+", re.IGNORECASE)
_HELD_OUT = ("val", "validation", "test", "testing", "unlabeled", "unlabelled")


class UnclearClasses(PerfnbError):
    """The folders do not show which level names the class. Passing `class_of` resolves it."""


def _is_annotation(folder: str) -> bool:
    return _ANNOTATIONS.fullmatch(split_names.subject(folder)) is not None


def without_annotations(images: list[str]) -> list[str]:
    """Leaves out masks/ beside images/, and x_mask.png beside x.png."""
    folders = {PurePosixPath(folder) for folder in {path.rpartition("/")[0] for path in images}}
    folders = {above for folder in folders for above in (folder, *folder.parents)}
    parents = {folder.parent for folder in folders if split_names.is_container(folder.name)}
    dropped = tuple(f"{f}/" for f in folders if f.parent in parents and _is_annotation(f.name))
    if dropped:
        images = [path for path in images if not path.startswith(dropped)]
    masks = {path: found[1] for path in images if (found := _MASK_FILE.fullmatch(path))}
    stems = {path.rpartition(".")[0] for path in images} if masks else set()
    return [path for path in images if masks.get(path) not in stems]


def labels(root: Path, paths: Sequence[str], class_of: ClassOf | None, checks: bool) -> list[str]:
    """The class of each path, or "" for none."""
    if class_of is not None:
        found = (class_of(PurePosixPath(path)) for path in paths)
        return ["" if name is None else str(name) for name in found]
    below = split_names.by_folder(paths)
    if _are_initials(below):
        return [path.rpartition("/")[0][2:] for path in paths]
    if checks and below:
        _check_names(root, below)
        _check_depth(root, below)
    return [path.partition("/")[0] if "/" in path else "" for path in paths]


def _are_initials(below: Below) -> bool:
    """Whether classes are grouped by first letter, as in Places and SUN: a/abbey/, b/beach/."""
    if not all(len(top) == 1 and split_names.is_nested(paths) for top, paths in below.items()):
        return False
    inner = [(top, name) for top in below for name in split_names.by_folder(below[top])]
    words = sum(name[:3].isalpha() and len(name) > 2 for _, name in inner)
    return words > len(inner) / 2 and all(name[0].lower() == top.lower() for top, name in inner)


def _check_names(root: Path, below: Below) -> None:
    roles = [top for top in below if _is_annotation(top) or split_names.subject(top) in _SOURCES]
    for top in below:
        if (
            split_names.is_container(top)
            or (len(below) == 1 and split_names.is_no_class(top))
            or top.lower() in _HELD_OUT
            or len(roles) == len(below) > 1
            or (_is_annotation(top) and _mirrors_another(top, below))
        ):
            raise UnclearClasses(
                f"The folder {top!r} in {root} does not look like a class. Give a folder with a "
                "subfolder for each class, or your own Dataset for masks and boxes; if it is one, "
                "pass perfnb.images(..., class_of=lambda path: path.parts[0])."
            )


def _mirrors_another(top: str, below: Below) -> bool:
    """Whether `top` repeats another folder's file names. mask/ beside no_mask/ does not count."""

    def stems(folder: str) -> set[str]:
        return {
            _ANNOTATIONS.sub("", p.rpartition(".")[0].lower()).strip("_-.") for p in below[folder]
        }

    word, own = split_names.subject(top).rstrip("s"), stems(top)
    return any(word not in other.lower() and own <= stems(other) for other in below)


def _check_depth(root: Path, below: Below) -> None:
    """Refuse a tree whose classes could be either the top folders or their subfolders."""
    inner = {
        top: split_names.by_folder(paths)
        for top, paths in below.items()
        if split_names.is_nested(paths)
    }
    # Subfolders such as clip1 and clip2 are parts of a class, unless every class has the same.
    unclear = [top for top in inner if len({re.sub(r"\d", "", name) for name in inner[top]}) > 1]
    are_all_nested = len(inner) == len(below) > 1
    if are_all_nested and len(set.intersection(*map(set, inner.values()))) > 1:
        unclear = list(inner)
    share = sum(len(below[top]) for top in unclear) / sum(map(len, below.values()))
    if share > (0 if are_all_nested else 0.5):
        top = unclear[0]
        name, (file, *_) = next(iter(inner[top].items()))
        raise UnclearClasses(
            f"In {root}, the class of {top}/{name}/{file} could be {top!r} or {name!r}. Pass "
            "perfnb.images(..., class_of=lambda path: path.parts[0]) for the first, or parts[1] "
            "for the second. Splits go above the classes, and are named train and val."
        )
