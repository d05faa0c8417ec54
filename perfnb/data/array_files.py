"""Finds inputs and labels in the built-in digits, an IDX folder or an .npz file."""

from __future__ import annotations

import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perfnb.data.idx import SPLITS, read_idx_folder
from perfnb.data.user_messages import warn
from perfnb.errors import PerfnbError, listed, nearest

Array = np.ndarray

_ROLES = {
    "inputs": "xs?|images?|imgs?|inputs?|data|features?|arr0",
    "labels": "ys?|labels?|lbls?|targets?|arr1",
}
_READABLE = "an .npz file, a folder of IDX files or of images, Parquet or tar shards of images"
_TABLE = (
    "For a table t from pandas, save numpy.savez('table.npz', x=t.drop(columns='label')"
    ".to_numpy(float), y=t['label'].tolist()) and give that file, or pass a TensorDataset."
)
_MOST_COLOURS = 4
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
        raise PerfnbError(f"{path} has no IDX files, images or shards; give {_READABLE}. {_TABLE}")
    arrays, unread = read_idx_folder(path) if path.is_dir() else _read_npz(path)
    layout = arrays.pop("layout", None)
    names: dict[tuple[str, str], str] = {}
    for name in arrays:
        if (meaning := _meaning(name)) and names.setdefault(meaning, name) != name:
            raise PerfnbError(
                f"{path} has two arrays of {' '.join(meaning)}, {names[meaning]} and {name}; "
                "keep only one."
            )
    splits = [split for split in SPLITS if any((split, role) in names for role in _ROLES)]
    is_paired = len(names) == 2 * len(splits) and ("train" in splits or len(splits) == 1)
    if not is_paired or "arr_2" in unread:  # four unnamed arrays come in two usual orders
        held = listed([*arrays, *unread], 10) or "empty"
        remedy = "name them x and y, or x_train, y_train, x_test and y_test"
        if path.is_dir():
            remedy = "give each split a file of images and a file of labels"
        raise PerfnbError(f"Cannot pair inputs with labels in {path} ({held}); {remedy}.")
    found = [
        _checked(path, arrays[names[split, "inputs"]], arrays[names[split, "labels"]], layout)
        for split in splits[:2]
    ]
    if unread:
        warn(
            f"Left out of {path}, since only inputs and labels named for train, val or test are "
            f"read: {listed(unread, 10)}."
        )
    return found[0], found[1] if len(found) > 1 else None


def _meaning(name: str) -> tuple[str, str] | None:
    """`X_test` and `testImages` both mean ("test", "inputs")."""
    bare = re.sub(r"[-_. ]", "", name.lower())
    for role, role_words in _ROLES.items():
        if re.fullmatch(role_words, bare):
            return "train", role
        for split, words in SPLITS.items():
            if re.fullmatch(f"({words})(set)?({role_words})|({role_words})({words})(set)?", bare):
                return split, role
    return None


def _read_npz(path: Path) -> tuple[dict[str, Array], list[str]]:
    """Return the arrays whose names are recognised, and the names of the others."""
    try:
        if zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as file:
                if all(name.endswith(".npy") for name in file.zip.namelist()):
                    used = {n: file[n] for n in file.files if _meaning(n) or n == "layout"}
                    return used, [name for name in file.files if name not in used]
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise PerfnbError(
            f"Cannot read {path} ({error}); save it again, with arrays of numbers or text."
        ) from None
    if path.suffix.lower() == ".npz":
        raise PerfnbError(
            f"{path} is not a whole .npz file; save it with numpy.savez(path, x=..., y=...)."
        )
    if _IDX.search(path.name):
        raise PerfnbError(f"{path} is only one IDX file; give its folder.")
    raise PerfnbError(f"{path} is not a kind of file that is read; give {_READABLE}. {_TABLE}")


def _checked(path: Path, inputs: Array, labels: Array, layout: Array | None) -> Examples:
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
    elif inputs.ndim == 4:
        stated = None if layout is None else "".join(layout.astype(str).flat).upper()
        order = stated or _evident_layout(*inputs.shape[1:])
        if order not in ("NCHW", "NHWC"):
            raise refuse(
                f"the layout {stated!r}"
                if stated
                else f"inputs of shape {inputs.shape}, whose channels could be first or last",
                "say which with numpy.savez(path, x=..., y=..., layout='NCHW') or layout='NHWC'",
            )
        if order == "NHWC":
            inputs = inputs.transpose(0, 3, 1, 2)
    return Examples(inputs, labels)


def _evident_layout(first: int, middle: int, last: int) -> str | None:
    """Infer NCHW or NHWC from a short axis and from square images. Return None if unclear."""
    signs = set()
    if (first <= _MOST_COLOURS) != (last <= _MOST_COLOURS):
        signs.add("NCHW" if first < last else "NHWC")
    if (middle == last) != (middle == first):
        signs.add("NCHW" if middle == last else "NHWC")
    if first == last == 1:  # both readings give the same values
        signs.add("NCHW")
    return signs.pop() if len(signs) == 1 else None
