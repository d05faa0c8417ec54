"""WebDataset shards: tar files in which `x.jpg` has its label in `x.cls`, `x.json` or `x.txt`."""

from __future__ import annotations

import json
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from perfnb.data.images.catalog import Catalog, Numbers, catalog
from perfnb.data.images.codecs import SUFFIXES
from perfnb.data.images.folders import is_hidden
from perfnb.errors import PerfnbError

ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LABEL_FILES = ("cls", "json", "txt")
"""The first that a sample has counts."""
_LABEL_KEYS = ("label", "cls", "class", "class_id", "label_id", "category", "target")
_MAX_LABEL_BYTES = 1 << 20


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
    labels: list[int | str | None] = []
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


def _samples(tar: tarfile.TarFile) -> Iterator[tuple[bytes, int, int, int | str | None]]:
    """Name, offset, size and label. A sample's files need not lie next to each other."""
    images: dict[str, tuple[bytes, int, int]] = {}
    labels: dict[str, tuple[int, int | str]] = {}
    for member in iter(tar.next, None):
        tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        parts = member.name.split("/")
        if not member.isfile() or any(is_hidden(part) and part.strip(".") for part in parts):
            continue
        stem, _, suffix = member.name.rpartition(".")
        suffix = suffix.lower()
        if suffix in SUFFIXES:
            images.setdefault(stem, (os.fsencode(member.name), member.offset_data, member.size))
        elif suffix in _LABEL_FILES and member.size <= _MAX_LABEL_BYTES:
            rank = _LABEL_FILES.index(suffix)
            if stem not in labels or rank < labels[stem][0]:
                label = _label(tar.fileobj.read(member.size), suffix)
                if label is not None:
                    labels[stem] = rank, label
    # tarfile takes a header that is cut short or damaged for the end.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
    for stem, image in images.items():
        key = stem if stem in labels else re.sub(r"\.[^/]*$", "", stem)  # x.rgb.jpg has x.cls
        if key == stem or key not in images:
            yield *image, labels.pop(key)[1] if key in labels else None


def _label(content: bytes, suffix: str) -> int | str | None:
    value: object = content.decode("utf-8-sig", "replace").strip()
    if suffix == "json":
        try:
            value = json.loads(str(value))
        except ValueError:
            return None
        if isinstance(value, dict):
            value = next((value[key] for key in _LABEL_KEYS if key in value), None)
    if isinstance(value, int) or re.fullmatch(r"-?\d{1,18}(\.0*)?", str(value)):
        return int(value if isinstance(value, int) else str(value).partition(".")[0])
    return value if isinstance(value, str) and value else None
