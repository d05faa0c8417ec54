"""Reads a folder of IDX files, as MNIST and its relatives are published."""

from __future__ import annotations

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from perfnb.errors import PerfnbError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?!\.)(?P<set>.*?)(?P<split>train|t10k|test|val)[-_.](?P<part>images|labels)[-_.]idx\d.*",
    re.IGNORECASE,
)


def read_idx_folder(folder: Path) -> dict[str, npt.NDArray[Any]]:
    """Arrays named like `train_images` and `test_labels`."""
    files: dict[str, Path] = {}
    sets = set()
    # torchvision keeps them in raw/, both packed and unpacked. Sorted, the unpacked come first.
    for path in sorted([*folder.glob("*"), *folder.glob("raw/*")]):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            sets.add(match["set"])
            files.setdefault(
                f"{match['split']}_{match['part']}".lower().replace("t10k", "test"), path
            )
    if not files:
        raise PerfnbError(
            f"{folder} has no IDX files such as train-images-idx3-ubyte.gz; give a folder that "
            "does, an .npz file, or a Dataset."
        )
    if len(sets) > 1:
        raise PerfnbError(f"{folder} holds {len(sets)} IDX data sets; give each its own folder.")
    return {name: _read(path) for name, path in files.items()}


def _read(path: Path) -> npt.NDArray[Any]:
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
        raise PerfnbError(f"Cannot read {path} ({error}); download or copy it again.") from None
    return values.reshape(shape)
