"""Batches from arrays held in memory: split, scaled, shuffled, shifted and normalised."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.data.files import Array, Examples, read_examples
from perfnb.errors import PerfnbError
from perfnb.kernels.crop.op import crop_boxes
from perfnb.kernels.crop.reference import crop_with_torch
from perfnb.memory.cache import new_tensor
from perfnb.memory.limits import memory

DIGITS_SIZE = 32
HELD_OUT = 0.2
IGNORED = -100
"""The label that torch's losses skip."""
_CHUNK_ELEMENTS = 1 << 19


@dataclass
class ArrayBatches:
    """Yields (float32 inputs, labels). With a generator it shuffles and shifts, from that alone."""

    inputs: Tensor
    labels: Tensor
    mean: Tensor
    std: Tensor
    batch_size: int
    generator: torch.Generator | None = None
    shift: int = 0
    use_kernel: bool = False
    smallest_batch: int = 1
    """A last batch below this size joins the one before."""
    rank: int = 0
    ranks: int = 1
    """Of this many processes, this one takes every so many batches."""

    def _bounds(self) -> list[tuple[int, int]]:
        count = len(self.labels)
        starts = range(0, max(1, count - self.smallest_batch + 1), self.batch_size)
        return list(itertools.pairwise([*starts, count]))[self.rank :: self.ranks]

    def __len__(self) -> int:
        return len(self._bounds())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        count = len(self.labels)
        boxes = torch.zeros(count, 4, dtype=torch.int64)
        if self.generator is None:
            boxes[:, 0] = torch.arange(count)
        else:
            boxes[:, 0] = torch.randperm(count, generator=self.generator)
            boxes[:, 1:3].random_(-self.shift, self.shift + 1, generator=self.generator)
        for start, stop in self._bounds():
            yield self.load(boxes[start:stop]), self.labels[boxes[start:stop, 0]]

    def load(self, boxes: Tensor) -> Tensor:
        """The inputs for rows of (example, top, left, flip)."""
        if self.inputs.ndim == 2:
            out = new_tensor((len(boxes), self.inputs.shape[1]))
            return torch.sub(self.inputs[boxes[:, 0]], self.mean, out=out).div_(self.std)
        size = self.inputs.shape[2], self.inputs.shape[3]
        if self.use_kernel:
            return crop_boxes(self.inputs, size, boxes, self.mean, self.std)
        return crop_with_torch(self.inputs, size, boxes, self.mean, self.std)


def array_batches(
    source: str | Path,
    val: str | Path | bool,
    batch_size: int,
    image_size: int | None,
    as_classes: bool = True,
) -> tuple[ArrayBatches, ArrayBatches | None, int | None]:
    """Training batches, validation batches, and the number of classes if the labels are classes.

    `val` is another source, True for the source's own held-out part, or False for none. Without
    `as_classes`, labels that are numbers keep their values and shape, for the user's own loss.
    """
    train, held_out = read_examples(source)
    if val is False:
        held_out = None
    elif val is not True:
        whole, own = read_examples(val)
        held_out = own or whole
    elif held_out is None:
        train, held_out = _split(source, train)
    is_digits = source == "digits"
    if is_digits:
        image_size = image_size or DIGITS_SIZE
    if image_size is not None and train.inputs.ndim == 2:
        raise PerfnbError(f"{source} holds rows of features, not images; leave image_size out.")

    parts = [train] if held_out is None else [train, held_out]
    inputs = [_scaled(part.inputs, image_size) for part in parts]
    if inputs[0].shape[1:] != inputs[-1].shape[1:]:
        raise PerfnbError(
            f"Training inputs have shape {tuple(inputs[0].shape[1:])} but validation inputs "
            f"{tuple(inputs[-1].shape[1:])}; make them alike."
        )
    labels, classes = _encoded(source, [part.labels for part in parts], as_classes)
    mean, std = _moments(inputs[0])
    batches = [
        ArrayBatches(x, y, mean, std, batch_size) for x, y in zip(inputs, labels, strict=True)
    ]
    batches[0].generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    batches[0].shift = inputs[0].shape[-1] // 16 if is_digits else 0
    return batches[0], None if held_out is None else batches[1], classes


def _split(source: str | Path, examples: Examples) -> tuple[Examples, Examples]:
    """The same split in every run, whatever its seed, so that runs can be compared."""
    if len(examples) < 2:
        raise PerfnbError(f"{source} has one example, too few to hold any out; pass val=False.")
    order = np.random.RandomState(0).permutation(len(examples))
    cut = max(1, round(HELD_OUT * len(examples)))
    return examples.take(order[cut:]), examples.take(order[:cut])


def _chunks(count: int, elements_each: int) -> Iterator[slice]:
    rows = max(1, _CHUNK_ELEMENTS // elements_each)
    return (slice(start, start + rows) for start in range(0, count, rows))


def _scaled(inputs: Array, size: int | None) -> Tensor:
    """uint8 stays uint8, and all else becomes float32."""
    resize = size is not None and inputs.shape[2:] != (size, size)
    shape = (*inputs.shape[:2], size or 0, size or 0) if resize else inputs.shape
    dtype = torch.uint8 if inputs.dtype == np.uint8 else torch.float32
    needed, available = math.prod(shape) * dtype.itemsize, memory().available_bytes
    if needed > available / 2:
        raise PerfnbError(
            f"The inputs would take {needed / 1e9:.1f} GB, over half of the {available / 1e9:.1f} "
            "GB available; use a smaller image_size, or a Dataset that loads them as needed."
        )
    out = torch.empty(shape, dtype=dtype)
    for rows in _chunks(len(inputs), math.prod(shape[1:])):
        part = torch.from_numpy(inputs[rows].astype(np.float32))
        if resize:
            part = F.interpolate(part, shape[2:], mode="bilinear", antialias=True)
        out[rows] = part.round_() if dtype == torch.uint8 else part
    return out


def _moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each channel or feature; 1 for one that is constant."""
    values = inputs.numpy()
    axes = (0, *range(2, values.ndim))
    mean = values.mean(axes, np.float64, keepdims=True)
    chunks = _chunks(len(values), values[0].size)
    squares = sum(np.square(values[rows] - mean).sum(axes) for rows in chunks)
    std = torch.tensor(np.sqrt(squares / (values.size / mean.size))).float()
    return torch.tensor(mean.ravel()).float(), torch.where(std > 0, std, 1.0)


def _encoded(
    source: str | Path, parts: list[Array], as_classes: bool
) -> tuple[list[Tensor], int | None]:
    """Class numbers, for labels that are whole numbers, text or one-hot rows; else float32."""
    if len({(part.shape[1:], part.dtype.kind in "US") for part in parts}) > 1:
        raise PerfnbError("Training and validation labels are of different kinds; make them alike.")
    labels = np.concatenate(parts)
    is_number = labels.dtype.kind in "buif"
    has_columns = labels.ndim == 2 and is_number and labels.shape[1] > 1
    if as_classes and has_columns and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    whole = labels.dtype.kind != "f" or (labels == labels.round()).all()
    classes = None
    if labels.size == len(labels) and whole and (as_classes or not is_number):
        labels = labels.ravel()
        counted = labels != IGNORED if is_number else np.ones(len(labels), bool)
        if not is_number or (labels[counted] < 0).any():
            numbers = np.full(len(labels), IGNORED)
            numbers[counted] = np.unique(labels[counted], return_inverse=True)[1]
            labels = numbers
        labels, classes = labels.astype(np.int64), int(labels.max()) + 1
    elif is_number:
        labels = labels.astype(np.int64 if labels.dtype.kind in "iu" else np.float32)
    else:
        raise PerfnbError(f"{source} has labels of shape {labels.shape}; give one per example.")
    return list(torch.from_numpy(labels).split([len(part) for part in parts])), classes
