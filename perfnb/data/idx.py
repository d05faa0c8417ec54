"""Reads a folder of IDX files, as MNIST and its relatives are published."""

from __future__ import annotations

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from perfnb.errors import PerfnbError, unreadable

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
SPLITS = {
    "train": "training|train|trn|tr",
    "val": "validation|valid|val|va|development|devel|dev|evaluation|eval|holdout|heldout",
    "test": "testing|test|tst|te|t10k",
}
"""The usual words for each split, in file names and array names."""
_ANY = re.compile(r"(?!\.).*[-_.]idx\d.*", re.IGNORECASE)
_NAME = re.compile(
    rf"(?:(?P<set>.*?)(?P<split>train|test|t10k|(?<![a-z])(?:{'|'.join(SPLITS.values())}))[-_.])?"
    r"(?P<part>images|labels)[-_.]idx\d.*",
    re.IGNORECASE,
)


def read_idx_folder(folder: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return arrays under names like `train-images`, and the IDX files that were not read."""
    files: dict[str, Path] = {}
    sets, unread = set(), []
    # torchvision keeps them in raw/, both packed and unpacked. The unpacked have shorter names.
    paths = sorted([*folder.glob("*"), *folder.glob("raw/*")], key=lambda p: (len(p.name), p))
    for path in paths:
        if not _ANY.fullmatch(path.name) or not path.is_file():
            continue
        if match := _NAME.fullmatch(path.name):
            sets.add(match["set"] or "")
            name = f"{match['split'] or 'train'}-{match['part']}".lower()
            if _spelling(files.setdefault(name, path)) == _spelling(path):
                continue
        unread.append(path.name)
    if not files:
        raise PerfnbError(
            f"{folder} has no IDX files named like train-images-idx3-ubyte.gz; rename them, or "
            "give an .npz file or a Dataset."
        )
    if len(sets) > 1:
        raise PerfnbError(f"{folder} holds {len(sets)} IDX data sets; give each its own folder.")
    return {name: _read(path) for name, path in files.items()}, unread


def _spelling(path: Path) -> str:
    """Normalise a file name, so that a gzipped file matches its unpacked copy."""
    return re.sub(r"\.gz$|[-_.]", "", path.name.lower())


def _read(path: Path) -> np.ndarray:
    try:
        data = path.read_bytes()
        if data[:2] == b"\x1f\x8b":  # by content: browsers unpack a download and keep its name
            data = gzip.decompress(data)
        if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _DTYPES:
            raise ValueError("it does not start like an IDX file")
        shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
        values = np.frombuffer(data, _DTYPES[data[2]], offset=4 + 4 * data[3])
        if values.size != math.prod(shape):
            raise ValueError(f"it has {values.size:,} of its {math.prod(shape):,} values")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise unreadable(path, error) from None
    return values.reshape(shape)
