"""Decodes, crops and normalises an image into its slot of a batch. Decoders can be pickled."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
from PIL import Image

from perfnb.data.images import codecs, transforms
from perfnb.data.images.codecs import Levels, Picture, Pixels
from perfnb.data.images.crops import Box, centre_box, random_box
from perfnb.errors import PerfnbError
from perfnb.kernels import backends, usage

T = TypeVar("T")
Floats = npt.NDArray[np.float32]
Labels = npt.NDArray[np.int64]

_SPARE_DETAIL = 2
"""A JPEG is decoded smaller only while its crop keeps this many pixels for each of the output's."""


class Item(NamedTuple):
    data: bytes
    label: int
    position: int
    """The index in the epoch's order, counted over all ranks."""
    name: str
    problem: str = ""
    """The read error, if there was one."""


class BadImage(PerfnbError):
    """An image that cannot be read or decoded. `skip_errors` leaves these out."""


@dataclass(frozen=True)
class Decoder:
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    max_pixels: int
    skip_errors: bool
    seed: int | None = None
    """None for validation, which makes no random draws."""
    stock: bool = False
    """Use only Pillow and NumPy, as a plain PyTorch loader would."""
    augment: bool = True
    """Crop and flip at random, or crop the centre for validation. False keeps the whole image."""
    levels: Levels | None = None
    transform: transforms.Transform | None = None
    tensor_shape: tuple[int, ...] | None = None
    """The shape that `transform` returns, if it returns floats."""
    loop_thread: int | None = None
    """The training thread. Seeding the global generators on another would race with its draws."""

    def __call__(
        self, items: Sequence[Item], epoch: int, skipped: dict[str, str]
    ) -> tuple[Floats, Labels]:
        """Decode one batch. Bad images are left out, and their errors go in `skipped`."""
        out = np.empty((len(items), *self.shape), np.float32)
        labels: list[int] = []
        for item in items:
            try:
                self.write(item, epoch, out[len(labels)])
                labels.append(item.label)
            except BadImage as error:
                skipped[item.name] = str(error)
        return out[: len(labels)], np.array(labels, np.int64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor_shape or (3, self.image_size, self.image_size)

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def uses_pillow(self) -> bool:
        return self.stock or self.transform is not None

    def write(self, item: Item, epoch: int, out: Floats) -> None:
        if not self.uses_pillow:
            picture, box = self.open(item, epoch)
            self.crop(decoding(item, picture.pixels), box, out)
            return
        result = self.transformed(item, epoch)
        shape = result.shape if isinstance(result, np.ndarray) else None
        if shape != self.tensor_shape:
            raise PerfnbError(
                f"transform gave {shape or 'an image'} for {item.name}, and "
                f"{self.tensor_shape or 'an image'} for the first; have it return one shape."
            )
        if isinstance(result, np.ndarray):
            out[:] = result
        else:
            self._crop_with_pillow(result, self._box(*result.size, item, epoch), out)

    def transformed(self, item: Item, epoch: int) -> Image.Image | Floats:
        """The whole image as Pillow decodes it, after the user's transform if there is one."""
        image = decoding(item, self._picture(item).image)
        if self.transform is None:
            return image
        key = (item.position,) if self.seed is None else (item.position, epoch, self.seed)
        may_seed = self.loop_thread in (None, threading.get_ident())
        return transforms.applied(self.transform, image, key if may_seed else None)

    def open(self, item: Item, epoch: int) -> tuple[Picture, Box]:
        """Read only the header, and choose the crop."""
        picture = self._picture(item)
        box = self._box(picture.width, picture.height, item, epoch)
        side = min(box.right - box.left, box.bottom - box.top)
        picture.shrink_up_to(side / (_SPARE_DETAIL * self.image_size))
        return picture, picture.as_decoded(box)

    def _picture(self, item: Item) -> Picture:
        if item.problem:
            raise _bad(item, item.problem)
        picture = decoding(item, lambda: Picture(item.data, not self.uses_pillow, self.levels))
        width, height = picture.width, picture.height
        if width * height > self.max_pixels:
            raise BadImage(
                f"{item.name} is {width:,}×{height:,}, over the limit of {self.max_pixels:,} "
                "pixels; shrink it, or give perfnb.images a larger max_pixels or skip_errors=True."
            )
        return picture

    def _box(self, width: int, height: int, item: Item, epoch: int) -> Box:
        if not self.augment:
            return Box(0.0, 0.0, float(width), float(height), flip=False)
        if self.seed is None:
            return centre_box(width, height)
        return random_box(width, height, self.seed, epoch, item.position)

    def crop(self, pixels: Pixels, box: Box, out: Floats) -> None:
        kernel()(pixels, *box, self._scaling, out)

    @cached_property
    def _scaling(self) -> Floats:
        return np.array([*self.mean, *(1 / value for value in self.std)], np.float32)

    def _crop_with_pillow(self, image: Image.Image, box: Box, out: Floats) -> None:
        size = self.image_size, self.image_size
        image = image.resize(size, Image.Resampling.BILINEAR, box[:4])
        if box.flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        out[:] = np.asarray(image).transpose(2, 0, 1)
        out -= self._scaling[:3, None, None]
        out *= self._scaling[3:, None, None]


@cache
def kernel() -> Any:
    """Return the resize kernel. The first call imports Numba, and compiles or loads it."""
    with usage.setting_up(backends.LOADING):
        from perfnb.kernels.resize.cpu import compiled

        return compiled()


def without_remedy(message: str) -> str:
    """Strip the advice from a `BadImage` message."""
    return message.rpartition("; ")[0]


def decoding(item: Item, step: Callable[[], T]) -> T:
    """Run one step of decoding, and turn a codec's error into a `BadImage`."""
    try:
        return step()
    except codecs.ERRORS as error:
        raise _bad(item, error) from None


def _bad(item: Item, why: object) -> BadImage:
    return BadImage(
        f"Cannot decode {item.name} ({why}); replace or remove it, or load with "
        "perfnb.images(..., skip_errors=True)."
    )
