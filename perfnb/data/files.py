"""Finds inputs and labels in the built-in digits, an IDX folder or an .npz file."""

from __future__ import annotations

import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from perfnb.data.idx import read_idx_folder
from perfnb.errors import PerfnbError, nearest

Array = npt.NDArray[Any]

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "inputs", "data", "features", "arr_0"), "inputs"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target", "arr_1"), "labels"),
}
_SPLIT = re.compile(r"[-_]?(train|val)(?:ing|idation|id)?[-_]?|[-_]?(test)[-_]?")
_IDX = re.compile(r"(images|labels)[-_.]idx\d", re.IGNORECASE)


@dataclass(frozen=True)
class Examples:
    inputs: Array
    """N×features or N×C×H×W."""
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, index: Array) -> Examples:
        return Examples(self.inputs[index], self.labels[index])


def has_idx_files(folder: Path) -> bool:
    return any(_IDX.search(path.name) for glob in ("*", "raw/*") for path in folder.glob(glob))


def read_examples(source: str | Path) -> tuple[Examples, Examples | None]:
    """The training examples, and the validation or test examples if the source has its own."""
    if source == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
        return Examples(pixels[:, None], digits.target), None
    path = Path(source).expanduser()
    if not path.exists():
        raise PerfnbError(
            f"There is no file or folder {path}; give a folder of images, shards or IDX files, an "
            ".npz file or 'digits'." + nearest(str(source), ["digits"])
        )
    if path.is_dir() and not has_idx_files(path):
        raise PerfnbError(
            f"{path} has no IDX files, images or shards; give a folder that does, an .npz file, "
            "or a Dataset."
        )
    arrays = read_idx_folder(path) if path.is_dir() else _read_npz(path)
    splits: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        split, role = _meaning(name)
        if role is not None and splits.setdefault(split, {}).setdefault(role, array) is not array:
            raise PerfnbError(f"{path} has two arrays of {split} {role}; keep only one.")
    if "train" not in splits and len(splits) == 1:
        splits = {"train": splits.popitem()[1]}
    if "train" not in splits or any(len(parts) < 2 for parts in splits.values()):
        raise PerfnbError(
            f"Cannot pair inputs with labels in {path} ({', '.join(arrays) or 'empty'}); "
            "name them x and y, or x_train, y_train, x_test and y_test."
        )
    held_out = splits.get("val") or splits.get("test")
    return _checked(path, **splits["train"]), _checked(path, **held_out) if held_out else None


def _meaning(name: str) -> tuple[str, str | None]:
    """`X_test` means ("test", "inputs")."""
    match = _SPLIT.search(name.lower())
    split = (match[1] or match[2]) if match else "train"
    return split, _ROLES.get(_SPLIT.sub("", name.lower(), count=1))


def _read_npz(path: Path) -> dict[str, Array]:
    if not zipfile.is_zipfile(path):
        raise PerfnbError(
            f"{path} is not a whole .npz file; save it with numpy.savez(path, x=..., y=...), or "
            "for images or IDX files give their folder."
        )
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: file[name] if _meaning(name)[1] else np.empty(0) for name in file.files}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise PerfnbError(
            f"Cannot read {path} ({error}); save it again, with arrays of numbers or text."
        ) from None


def _checked(path: Path, inputs: Array, labels: Array) -> Examples:
    def refuse(problem: str, remedy: str) -> PerfnbError:
        return PerfnbError(f"{path} has {problem}; {remedy}.")

    if inputs.dtype.kind not in "buif" or not 2 <= inputs.ndim <= 4:
        found = f"{inputs.dtype} inputs of shape {inputs.shape}"
        raise refuse(found, "give numbers as N×features, N×H×W, N×H×W×C or N×C×H×W")
    if inputs.size == 0:
        raise refuse("no examples", "check how it was saved")
    if labels.ndim == 0 or len(labels) != len(inputs):
        raise refuse(
            f"{len(inputs)} inputs but labels of shape {labels.shape}", "give one for each"
        )
    for array in (inputs, labels):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise refuse("NaN or infinite values", "drop or fill them")
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] < inputs.shape[1]:  # channels are the shorter end
        inputs = inputs.transpose(0, 3, 1, 2)
    return Examples(inputs, labels)
