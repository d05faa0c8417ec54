"""Turns the labels of an .npz file or IDX folder into class numbers or regression targets."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from perfnb.data.array_files import Array, Examples
from perfnb.data.user_messages import warn
from perfnb.errors import PerfnbError, listed

IGNORED = -100
"""The default `ignore_index` of torch's losses."""
UNLABELLED = -1
_FEW = 30
"""With this few distinct labels, their distribution cannot show that they are measurements."""
_HUGE_ID = 100_000


def encoded(
    source: str | Path, parts: list[Examples], as_classes: bool
) -> tuple[list[Examples], list[str] | None]:
    """Return each part's labelled examples and, if the labels are classes, the class names.

    Whole numbers, text and one-hot rows are classes. Without `as_classes`, only text is.
    """
    if len({(part.labels.shape[1:], part.labels.dtype.kind in "US") for part in parts}) > 1:
        raise PerfnbError("Training and validation labels are of different kinds; make them alike.")
    labels = np.concatenate([part.labels for part in parts])
    is_number = labels.dtype.kind in "buif"
    has_columns = labels.ndim == 2 and is_number and labels.shape[1] > 1
    if as_classes and has_columns and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    is_flat = labels.size == len(labels)
    is_whole = labels.dtype.kind != "f" or (labels == labels.round()).all()
    names = None
    if is_number and not (as_classes and is_flat and is_whole):
        labels = labels.astype(np.int64 if labels.dtype.kind in "iu" else np.float32)
    elif is_flat and (is_number or labels.dtype.kind in "US"):
        labels, names = _from_numbers(source, labels.ravel()) if is_number else _from_text(labels)
    else:
        raise PerfnbError(
            f"{source} has {labels.dtype} labels of shape {labels.shape}; give one number or one "
            "text per example."
        )
    pieces = np.split(labels, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    parts = [Examples(part.inputs, piece) for part, piece in zip(parts, pieces, strict=True)]
    if names is not None and (missing := np.count_nonzero(labels == UNLABELLED)):
        parts = [part.take(part.labels != UNLABELLED) for part in parts]
        remedy = "if -1 is a class, number the classes from 0"
        if len(np.setdiff1d(parts[0].labels, IGNORED)) < 2:
            raise PerfnbError(
                f"{source} has fewer than two classes to train on, since the label -1 or an empty "
                f"one means unlabelled; {remedy}."
            )
        warn(
            f"{missing:,} of {len(labels):,} examples in {source} are unlabelled (-1 or empty), "
            f"and are left out; {remedy}."
        )
    return parts, names


def only_in_validation(train: Examples, val: Examples, names: list[str]) -> str | None:
    """Name the validation classes that have no training example, or return None."""
    unseen = np.setdiff1d(val.labels, np.append(train.labels, IGNORED))
    shown = listed([names[number] for number in unseen], 3)
    return f"the class{'es' * (len(unseen) > 1)} {shown}" if len(unseen) else None


def _from_text(labels: Array) -> tuple[Array, list[str]]:
    values, numbers = np.unique(labels.ravel(), return_inverse=True)
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()]
    is_signed = set(texts) - {""} in ({"-1", "1"}, {"-1", "+1"})
    is_class = np.array([text != "" and (text != "-1" or is_signed) for text in texts])
    table = np.where(is_class, is_class.cumsum() - 1, UNLABELLED)
    return table[numbers], [repr(text) for text, kept in zip(texts, is_class, strict=True) if kept]


def _from_numbers(source: str | Path, labels: Array) -> tuple[Array, list[str]]:
    wrapped = np.iinfo(labels.dtype).max if labels.dtype.kind == "u" else 0
    if labels.dtype.kind == "f" and float(np.abs(labels).max()) >= 2**63:
        raise _quantities(source, np.unique(labels), len(labels))
    labels = labels.astype(np.int64)
    values, counts = np.unique(labels[labels != IGNORED], return_counts=True)
    if values.tolist() == [-1, 1]:  # two classes; reading -1 as unlabelled would leave only one
        return np.where(labels == -1, 0, labels), ["-1", "1"]
    values, counts = values[values != UNLABELLED], counts[values != UNLABELLED]
    if not len(values):
        raise PerfnbError(f"{source} has no labelled examples; -1 and -100 mean no label.")
    if values[0] < 0:
        raise PerfnbError(
            f"{source} has the label {values[0]}, which is no class number; number the classes "
            "from 0, with -1 for unlabelled, or for a regression pass your own model and loss."
        )
    if len(values) > 2 and values[-1] == wrapped and values[-2] < wrapped // 2:
        raise PerfnbError(
            f"{source} has the label {wrapped}, which may be a class or -1 stored without its "
            "sign; save the labels as int64, with -1 for unlabelled."
        )
    if _look_measured(values, counts):
        raise _quantities(source, values, len(labels))
    if values[-1] >= max(_HUGE_ID, 1000 * len(values)):
        warn(
            f"The {len(values):,} labels of {source} go up to {values[-1]}, so they are numbered "
            "from 0 in sorted order."
        )
        return np.where(labels < 0, labels, values.searchsorted(labels)), list(map(str, values))
    return labels, list(map(str, range(values[-1] + 1)))


def _look_measured(values: Array, counts: Array) -> bool:
    """Whether sorted labels with these counts look like prices or ages rather than classes."""
    different, filled = len(values), len(values) / (int(values[-1]) + 1)
    if different > 4 and filled < 0.25 and np.mean(counts == 1) > 0.4:
        return True  # They are far apart, and hardly repeat.
    if different <= _FEW:
        return False
    if values[0] <= 1 and filled >= 0.9:
        return False  # Nearly every number is used, however few examples each has.
    steps = values // np.gcd.reduce(values)
    if steps[0] > different / 10 and different > (steps[-1] - steps[0]) / 2:
        return True  # They fill a range that starts far from 0.
    # Neighbouring amounts are about equally common, and neighbouring ids are unrelated.
    level = np.log(counts) - np.log(counts).mean()
    return bool(counts.max() >= 5 * counts.min() and level[1:] @ level[:-1] > 0.5 * level @ level)


def _quantities(source: str | Path, values: Array, count: int) -> PerfnbError:
    return PerfnbError(
        f"{source} has {len(values):,} different labels from {values[0]} to {values[-1]} for "
        f"{count:,} examples, which look like quantities, not classes; for a regression pass your "
        "own model and a loss such as nn.MSELoss(), or number the classes from 0 with "
        "numpy.unique(y, return_inverse=True)[1]."
    )
