"""WebDataset shards: tar files in which `x.jpg` has its label in `x.cls`, `x.json` or `x.txt`."""

from __future__ import annotations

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

import numpy as np

from perfnb.data.images.catalog import UNLABELLED, Catalog, Numbers, catalog
from perfnb.data.images.codecs import SUFFIXES
from perfnb.data.images.folders import is_hidden
from perfnb.errors import PerfnbError

ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LABEL_FILES = ("cls", "json", "txt")
"""The first that a sample has counts."""
_LABEL_KEYS = ("label", "cls", "class", "class_id", "label_id", "category", "target")
_MAX_LABEL_BYTES = 1 << 20

Label = int | str | None
_Key = tuple[str, int]
"""A sample's stem, and how often that has come before, as it does in joined shards."""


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
    """Plain ones, whose images are read where they lie, in any order."""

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
        why = str(error).partition(":\n")[0]
        raise PerfnbError(f"Cannot read {path} ({why}); download or copy it again.") from None


def tar_shards(paths: Sequence[str]) -> Catalog:
    labels: list[Label] = []
    starts, places, members, compressed = [0], [], [], False
    for path in paths:
        with _opened(path) as tar:
            compressed |= not hasattr(tar.fileobj, "raw")
            found = list(_samples(tar))
        starts.append(starts[-1] + len(found))
        members.append(np.array([sample[0] for sample in found], np.bytes_))
        places.append(np.array([sample[1:3] for sample in found], np.int64).reshape(-1, 2))
        labels += (sample[3] for sample in found)
    offsets, sizes = np.concatenate(places).T
    kind = CompressedTars if compressed else Tars
    store = kind(paths, np.array(starts), offsets, sizes, np.concatenate(members))
    return catalog(paths[0], store, labels)


def _samples(tar: tarfile.TarFile) -> Iterator[tuple[bytes, int, int, Label]]:
    """Name, offset, size and label. A sample's files need not lie next to each other."""
    images: dict[_Key, tuple[bytes, int, int]] = {}
    labels: dict[_Key, tuple[int, Label]] = {}
    for key, name, content in _files(tar):
        if isinstance(content, tuple):
            images.setdefault(key, (os.fsencode(name), *content))
        elif content is not None:
            found = _LABEL_FILES.index(name.rpartition(".")[2].lower()), content
            labels[key] = min(labels.get(key, found), found, key=lambda ranked: ranked[0])
    # x.rgb.jpg has x.cls, and x.depth.png beside it has none.
    for key in sorted(images.keys() - labels.keys(), key=lambda key: _rank(images[key])):
        shorter = re.sub(r"\.[^/]*$", "", key[0]), key[1]
        if shorter != key and shorter in images:
            del images[key]
        elif shorter in labels:
            labels[key] = labels.pop(shorter)
    for key, image in images.items():
        yield *image, labels[key][1] if key in labels else None


def _rank(image: tuple[bytes, int, int]) -> tuple[bool, bool, int]:
    """Least for the likeliest photo among a sample's images."""
    name = image[0].lower()
    is_named = re.search(rb"\.(rgb|image|img|colou?r)\.\w+$", name)
    return not is_named, not name.endswith((b".jpg", b".jpeg")), image[1]


def _files(tar: tarfile.TarFile) -> Iterator[tuple[_Key, str, tuple[int, int] | Label]]:
    """Key, name, and an image's offset and size or else a label."""
    contents: dict[str, tuple[int, int] | Label] = {}
    repeats = Counter[str]()
    for member in iter(tar.next, None):
        tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        name = member.name
        stem, _, suffix = name.rpartition(".")
        suffix = suffix.lower()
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
        yield (stem, repeats[name]), name, content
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
            # A null says that there is none, so that a caption in x.txt is not taken for one.
            value = next((v for v in stated if v is not None), UNLABELLED) if stated else None
    if isinstance(value, int) or re.fullmatch(r"-?\d{1,18}(\.0*)?", str(value)):
        return int(value if isinstance(value, int) else str(value).partition(".")[0])
    return value if isinstance(value, str) and value else None
