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

from perfnb.data.array_files import Array, Examples, read_examples
from perfnb.data.array_labels import encoded, only_in_validation
from perfnb.data.user_messages import warn
from perfnb.errors import PerfnbError
from perfnb.fusion import agreement, choosing
from perfnb.kernels.crop.op import crop_boxes
from perfnb.kernels.crop.reference import crop_with_torch
from perfnb.memory.cache import new_tensor
from perfnb.memory.limits import check_room

DIGITS_SIZE = 32
HELD_OUT = 0.2
_CHUNK_ELEMENTS = 1 << 19


@dataclass
class ArrayBatches:
    """Yields (float32 inputs, labels). If `generator` is set, it drives shuffling and shifting."""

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
    is_normalised: bool = False
    """`mean` and `std` have been applied to `inputs`, since float32 could not hold the values."""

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
        """Return the normalised inputs for `boxes`, whose rows are (example, top, left, flip)."""
        mean, std = self.mean, self.std
        if self.is_normalised:
            mean, std = torch.zeros_like(mean).float(), torch.ones_like(std).float()
        if self.inputs.ndim == 2:
            out = new_tensor((len(boxes), self.inputs.shape[1]))
            return torch.sub(self.inputs[boxes[:, 0]], mean, out=out).div_(std)
        size = self.inputs.shape[2], self.inputs.shape[3]
        is_ready = self.use_kernel and choosing.verdict((agreement.crop, self.inputs.dtype))
        crop = crop_boxes if is_ready else crop_with_torch
        return crop(self.inputs, size, boxes, mean, std)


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
    parts, names = _parts(source, val, as_classes)
    is_digits = source == "digits"
    if is_digits:
        image_size = image_size or DIGITS_SIZE
    if image_size is not None and parts[0].inputs.ndim == 2:
        raise PerfnbError(f"{source} holds rows of features, not images; leave image_size out.")
    first, last = (part.inputs.shape[1:] for part in (parts[0], parts[-1]))
    if first != last and (image_size is None or (len(first), first[0]) != (len(last), last[0])):
        raise PerfnbError(
            f"Training inputs have shape {first} but validation inputs {last}; make them alike."
        )

    span = _span_beyond_float32(parts[0].inputs)
    inputs = [_scaled(part.inputs, image_size, span) for part in parts]
    mean, std = _moments(inputs[0])
    if span is not None:
        for x in inputs:
            x.movedim(1, -1).sub_(mean).div_(std)
        low, width = (torch.from_numpy(end.astype(np.float64).ravel()) for end in span)
        mean, std = low + width * mean, width * std
    batches = [
        ArrayBatches(
            x, torch.from_numpy(part.labels), mean, std, batch_size, is_normalised=span is not None
        )
        for x, part in zip(inputs, parts, strict=True)
    ]
    batches[0].generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    batches[0].shift = inputs[0].shape[-1] // 16 if is_digits else 0
    return batches[0], batches[1] if len(parts) > 1 else None, None if names is None else len(names)


def _parts(
    source: str | Path, val: str | Path | bool, as_classes: bool
) -> tuple[list[Examples], list[str] | None]:
    """Return [training] or [training, validation] examples, and the class names."""
    train, held_out = read_examples(source)
    if val is False:
        held_out = None
    elif val is not True:
        whole, own = read_examples(val)
        held_out = own or whole
    parts, names = encoded(source, [train] if held_out is None else [train, held_out], as_classes)
    if not parts[-1] and val is not True:
        raise PerfnbError(f"{val} has no labelled examples; give another val, or val=False.")
    parts = [part for part in parts if part]  # competitions publish a test split without labels
    is_split_here = val is True and len(parts) == 1
    if is_split_here:
        parts = list(map(parts[0].take, split_rows(source, len(parts[0]), "example")))
    if names and (unseen := only_in_validation(parts[0], parts[-1], names)):
        if not is_split_here:
            raise PerfnbError(
                f"The validation data has {unseen}, which the training data in {source} lacks; "
                "label both alike, drop those examples, or pass val=False."
            )
        warn(f"The fifth of {source} that is held out has every example of {unseen}.")
    return parts, names


def split_rows(source: str | Path, count: int, noun: str) -> tuple[Array, Array]:
    """Pick rows for training and validation. No seed changes them, so that runs can be compared."""
    if count < 2:
        raise PerfnbError(f"{source} has one {noun}, too few to hold any out; pass val=False.")
    order = np.random.RandomState(0).permutation(count)
    cut = max(1, round(HELD_OUT * count))
    return order[cut:], order[:cut]


def _chunks(count: int, elements_each: int) -> Iterator[slice]:
    rows = max(1, _CHUNK_ELEMENTS // elements_each)
    return (slice(start, start + rows) for start in range(0, count, rows))


def _span_beyond_float32(inputs: Array) -> tuple[Array, Array] | None:
    """Each channel's lowest value and range, if a cast to float32 would lose their detail."""
    if inputs.dtype.itemsize == 1:
        return None
    axes = (0, *range(2, inputs.ndim))
    # Times in nanoseconds have more digits than even float64 holds.
    exact = np.longdouble if inputs.dtype.kind in "iu" and inputs.itemsize == 8 else np.float64
    low, high = (end(axes, keepdims=True).astype(exact) for end in (inputs.min, inputs.max))
    width, size = high - low, np.maximum(abs(low), abs(high))
    is_lost = (size > 1e30) | ((width > 0) & ((width < size / 64) | (width < 1e-30)))
    return (low, np.where(width > 0, width, 1)) if is_lost.any() else None


def _scaled(inputs: Array, size: int | None, span: tuple[Array, Array] | None) -> Tensor:
    """Resize the inputs, and convert all but uint8 to float32. A `span` is mapped to 0..1 first."""
    resize = size is not None and inputs.shape[2:] != (size, size)
    shape = (*inputs.shape[:2], size or 0, size or 0) if resize else inputs.shape
    dtype = torch.uint8 if inputs.dtype == np.uint8 and span is None else torch.float32
    remedy = "use a smaller image_size, or a Dataset that loads them as needed"
    check_room("The inputs", math.prod(shape) * dtype.itemsize, remedy)
    out = torch.empty(shape, dtype=dtype)
    for rows in _chunks(len(inputs), math.prod(shape[1:])):
        values = inputs[rows] if span is None else (inputs[rows] - span[0]) / span[1]
        part = torch.from_numpy(values.astype(np.float32))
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
