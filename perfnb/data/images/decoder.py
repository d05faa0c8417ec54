"""From an encoded image to its place in a batch. It needs no files, and can be pickled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

from perfnb.data.images import codecs
from perfnb.data.images.codecs import Picture, Pixels
from perfnb.data.images.crops import Box, centre_box, random_box
from perfnb.errors import PerfnbError
from perfnb.kernels import backends, usage

Floats = npt.NDArray[np.float32]
Labels = npt.NDArray[np.int64]

_SPARE_DETAIL = 2
"""A JPEG is decoded smaller only while its crop keeps this many pixels for each of the output's."""


class Item(NamedTuple):
    data: bytes
    label: int
    position: int
    """In the epoch's order, over all ranks."""
    name: str
    problem: str = ""
    """Why it could not be read, if so."""


class BadImage(PerfnbError):
    """One that `skip_errors` would leave out."""


@dataclass(frozen=True)
class Decoder:
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    max_pixels: int
    skip_errors: bool
    seed: int | None = None
    """None for the centre crop."""
    stock: bool = False
    """Pillow and NumPy alone."""

    def __call__(
        self, items: Sequence[Item], epoch: int, skipped: dict[str, str] | None = None
    ) -> tuple[Floats, Labels]:
        """One batch. It lacks the images that were skipped, which `skipped` is told by name."""
        out = np.empty((len(items), *self.shape), np.float32)
        labels: list[int] = []
        for item in items:
            try:
                self.write(item, epoch, out[len(labels)])
                labels.append(item.label)
            except BadImage as error:
                if not self.skip_errors:
                    raise
                if skipped is not None:
                    skipped[item.name] = str(error)
        return out[: len(labels)], np.array(labels, np.int64)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.image_size, self.image_size

    def write(self, item: Item, epoch: int, out: Floats) -> None:
        picture, box = self.open(item, epoch)
        if self.stock:
            self._with_pillow(item, picture, box, out)
        else:
            self.crop(self.decode(item, picture), box, out)

    def open(self, item: Item, epoch: int) -> tuple[Picture, Box]:
        """Reads the header alone, and chooses the crop."""
        if item.problem:
            raise _bad(item, item.problem)
        try:
            picture = Picture(item.data, turbo=not self.stock)
        except codecs.ERRORS as error:
            raise _bad(item, error) from None
        width, height = picture.width, picture.height
        if width * height > self.max_pixels:
            raise BadImage(
                f"{item.name} is {width:,}×{height:,}, over the limit of {self.max_pixels:,} "
                "pixels; shrink it, or give perfnb.images a larger max_pixels or skip_errors=True."
            )
        if self.seed is None:
            box = centre_box(width, height)
        else:
            box = random_box(width, height, self.seed, epoch, item.position)
        if not self.stock:
            side = min(box.right - box.left, box.bottom - box.top)
            picture.shrink_up_to(side / (_SPARE_DETAIL * self.image_size))
        return picture, picture.as_decoded(box)

    def decode(self, item: Item, picture: Picture) -> Pixels:
        try:
            return picture.pixels()
        except codecs.ERRORS as error:
            raise _bad(item, error) from None

    def crop(self, pixels: Pixels, box: Box, out: Floats) -> None:
        kernel()(pixels, *box, self._scaling, out)

    @cached_property
    def _scaling(self) -> Floats:
        return np.array([*self.mean, *(1 / value for value in self.std)], np.float32)

    def _with_pillow(self, item: Item, picture: Picture, box: Box, out: Floats) -> None:
        try:
            image = picture.image()
        except codecs.ERRORS as error:
            raise _bad(item, error) from None
        image = image.resize(self.shape[1:], Image.Resampling.BILINEAR, box[:4])
        if box.flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        out[:] = np.asarray(image).transpose(2, 0, 1)
        out -= self._scaling[:3, None, None]
        out *= self._scaling[3:, None, None]


_kernel: Any = None


def kernel() -> Any:
    """The first call loads Numba, and compiles or reads the disk cache."""
    global _kernel
    if _kernel is None:
        with usage.setting_up(backends.LOADING):
            from perfnb.kernels.resize.cpu import compiled

            _kernel = compiled()
    return _kernel


def without_remedy(message: str) -> str:
    """Of a `BadImage`, where its advice does not apply."""
    return message.rpartition("; ")[0]


def _bad(item: Item, why: object) -> BadImage:
    return BadImage(
        f"Cannot decode {item.name} ({why}); replace or remove it, or load with "
        "perfnb.images(..., skip_errors=True)."
    )
