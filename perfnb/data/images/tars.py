"""WebDataset shards: tar files in which `x.jpg` has its label in `x.cls`, `x.json` or `x.txt`."""

from __future__ import annotations

import itertools
import json
import lzma
import os
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perfnb.data.images.catalog import UNLABELLED, Catalog, Numbers, catalog
from perfnb.data.images.codecs import SUFFIXES
from perfnb.data.images.image_files import is_hidden
from perfnb.errors import PerfnbError, unreadable

ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LABEL_FILES = ("cls", "class", "cls2", "label", "json", "txt")
"""Suffixes of label files, in order of preference."""
_LABEL_KEYS = ("label", "cls", "class", "class_id", "label_id", "category", "target")
_MAX_LABEL_BYTES = 1 << 20

Label = int | str | None
_Key = tuple[str, int]
"""A file name up to its first dot, and its repeat count, since joined shards repeat names."""


class _Image(NamedTuple):
    order: int
    stem: str
    name: str
    offset: int
    size: int


class _LabelFile(NamedTuple):
    rank: int
    stem: str
    name: str
    label: Label


@dataclass(frozen=True)
class _Index:
    paths: Sequence[str]
    starts: Numbers
    offsets: Numbers
    sizes: Numbers
    members: np.ndarray

    def name(self, row: int) -> str:
        return f"{os.fsdecode(self.members[row])} in {self._path(row)}"

    def fingerprint(self) -> Numbers:
        return self.sizes

    def _path(self, row: int) -> str:
        return self.paths[int(self.starts.searchsorted(row, "right")) - 1]


class Tars(_Index):
    """Uncompressed tars, which allow random access."""

    def size(self, row: int) -> int:
        return int(self.sizes[row])

    def read(self, row: int) -> bytes:
        with open(self._path(row), "rb", buffering=0) as file:
            file.seek(self.offsets[row])
            return file.read(self.size(row))


class CompressedTars(_Index):
    @property
    def nbytes(self) -> int:
        return max(1, int(self.sizes.sum()))

    def stream(self, piece: int) -> Generator[tuple[str, bytes], None, None]:
        with _opened(self.paths[piece]) as tar:
            for row in range(self.starts[piece], self.starts[piece + 1]):
                tar.fileobj.seek(int(self.offsets[row]))
                yield self.name(row), tar.fileobj.read(int(self.sizes[row]))


@contextmanager
def _opened(path: str) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as tar:
            yield tar
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(path, str(error).partition(":\n")[0]) from None


def tar_shards(paths: Sequence[str]) -> Catalog:
    labels: list[Label] = []
    starts, places, members, compressed = [0], [], [], False
    for path in paths:
        with _opened(path) as tar:
            compressed |= not hasattr(tar.fileobj, "raw")
            found = _samples(tar)
        starts.append(starts[-1] + len(found))
        members.append(np.array([os.fsencode(image.name) for image, _ in found], np.bytes_))
        places.append(np.array([(i.offset, i.size) for i, _ in found], np.int64).reshape(-1, 2))
        labels += (label for _, label in found)
    offsets, sizes = np.concatenate(places).T
    kind = CompressedTars if compressed else Tars
    store = kind(paths, np.array(starts), offsets, sizes, np.concatenate(members))
    return catalog(paths[0], store, labels)


def _samples(tar: tarfile.TarFile) -> list[tuple[_Image, Label]]:
    """Return each image and its label. A sample's files need not be adjacent."""
    images: dict[_Key, list[_Image]] = {}
    labels: dict[_Key, list[_LabelFile]] = {}
    for order, (key, name, content) in enumerate(_files(tar)):
        stem, _, suffix = name.rpartition(".")
        if isinstance(content, tuple):
            images.setdefault(key, []).append(_Image(order, stem, name, *content))
        elif content is not None:
            rank = _LABEL_FILES.index(suffix.lower())
            labels.setdefault(key, []).append(_LabelFile(rank, stem, name, content))
    pairs = (_paired(tar.name, key[0], group, labels.get(key, [])) for key, group in images.items())
    return sorted(itertools.chain.from_iterable(pairs), key=lambda pair: pair[0].order)


def _paired(
    path: object, key: str, images: list[_Image], labels: list[_LabelFile]
) -> list[tuple[_Image, Label]]:
    """Pair the images and labels of one key. Names such as cat.1.jpg give several samples."""
    if len(images) == len(labels) == 1:
        return [(images[0], labels[0].label)]
    if not labels:
        return [(image, None) for image in images]
    labels = sorted(labels, key=lambda file: (file.rank, file.stem != key))
    best = {file.stem: file for file in labels if file.rank == labels[0].rank}
    stems = {image.stem for image in images}
    if len(paired := stems & best.keys()) > 1 or (paired and key not in stems | best.keys()):
        own = {file.stem: file.label for file in reversed(labels)}
        firsts = {image.stem: image for image in reversed(images)}
        return [(image, own.get(stem)) for stem, image in firsts.items()]
    image, *others = sorted(images, key=lambda image: _rank(key, image))
    rivals = [o.name for o in others if _rank(key, o) == _rank(key, image) and o.stem != image.stem]
    rivals = [image.name, *rivals] if rivals else []
    if key not in best and len({file.label for file in best.values()}) > 1:
        rivals = [file.name for file in best.values()]
    if rivals:
        raise PerfnbError(
            f"{rivals[0]} and {rivals[1]} in {path} belong to one sample, and either could be "
            f"meant; name its image {key}.jpg or {key}.png, and its label {key}.cls."
        )
    return [(image, labels[0].label)]


def _rank(key: str, image: _Image) -> tuple[bool, bool, bool]:
    """Return a sort key that puts a sample's photo before its masks and depth maps."""
    is_named = re.search(r"\.(rgb|image|img|input|colou?r)$", image.stem.lower())
    return image.stem != key, not is_named, not image.name.lower().endswith((".jpg", ".jpeg"))


def _files(tar: tarfile.TarFile) -> Iterator[tuple[_Key, str, tuple[int, int] | Label]]:
    """Yield each file's key, name and content: (offset, size) for an image, or else a label."""
    contents: dict[str, tuple[int, int] | Label] = {}
    repeats = Counter[str]()
    for member in iter(tar.next, None):
        tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        name = member.name
        suffix = name.rpartition(".")[2].lower()
        if any(is_hidden(part) and part.strip(".") for part in name.split("/")):
            continue
        if member.isfile() and suffix in SUFFIXES:
            content: tuple[int, int] | Label = member.offset_data, member.size
        elif member.isfile() and suffix in _LABEL_FILES and member.size <= _MAX_LABEL_BYTES:
            content = _label(tar.fileobj.read(member.size), suffix)
        elif member.islnk() and member.linkname in contents:
            content = contents[member.linkname]
            if suffix not in (SUFFIXES if isinstance(content, tuple) else _LABEL_FILES):
                continue
        else:
            continue
        if name in contents:
            repeats[name] += 1
        contents[name] = content
        folder, slash, file = name.rpartition("/")
        yield (folder + slash + file.partition(".")[0], repeats[name]), name, content
    # tarfile takes a header that is cut short or damaged for the end.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")


def _label(content: bytes, suffix: str) -> Label:
    value: object = content.decode("utf-8-sig", "replace").strip()
    if suffix == "json":
        try:
            value = json.loads(str(value))
        except ValueError:
            return None
        if isinstance(value, dict):
            stated = [value[key] for key in _LABEL_KEYS if key in value]
            # An explicit null means unlabelled, so that a caption in x.txt is not used.
            value = next((v for v in stated if v is not None), UNLABELLED) if stated else None
    if isinstance(value, int) or re.fullmatch(r"-?\d{1,18}(\.0*)?", str(value)):
        return int(value if isinstance(value, int) else str(value).partition(".")[0])
    return value if isinstance(value, str) and value else None
