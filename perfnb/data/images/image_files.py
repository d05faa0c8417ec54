"""Lists and reads loose image files."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from perfnb.data.images.catalog import UNLABELLED, Catalog
from perfnb.errors import PerfnbError

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def walk(root: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the sorted POSIX paths of the files below `root`, skipping links to ancestors."""
    real = os.path.realpath(root)
    if any(f"{folder}{os.sep}".startswith(real.rstrip(os.sep) + os.sep) for folder in above):
        return
    try:
        with os.scandir(root) as found:
            entries = sorted((e.name, e.is_dir()) for e in found if not is_hidden(e.name))
    except OSError as error:
        raise PerfnbError(f"Cannot list {root} ({error.strerror}); check its rights.") from None
    for name, is_folder in entries:
        if is_folder:
            yield from walk(os.path.join(root, name), f"{prefix}{name}/", (*above, real))
        else:
            yield prefix + name


class Folder:
    def __init__(self, root: str, paths: Sequence[str]) -> None:
        self._root = os.path.join(root, "")
        self._paths = np.array([os.fsencode(path) for path in paths], np.bytes_)

    def name(self, row: int) -> str:
        return self._root + os.fsdecode(self._paths[row])

    def fingerprint(self) -> np.ndarray:
        return self._paths

    def size(self, row: int) -> int:
        return os.stat(self.name(row)).st_size

    def read(self, row: int) -> bytes:
        with open(self.name(row), "rb", buffering=0) as file:
            return file.readall()


def image_files(root: str, paths: Sequence[str], labels: Sequence[str]) -> Catalog:
    """Build a catalog from paths below `root` and their class names. "" means no class."""
    # macOS writes accents decomposed.
    names = {label: unicodedata.normalize("NFC", label) for label in set(labels) - {""}}
    classes = sorted(set(names.values()))
    number = {name: at for at, name in enumerate(classes)}
    numbers = np.array([number[names[one]] if one else UNLABELLED for one in labels], np.int64)
    return Catalog(Folder(root, paths), numbers, classes, np.flatnonzero(numbers != UNLABELLED))
