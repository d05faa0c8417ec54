"""Encoded bytes to upright RGB pixels: libjpeg-turbo for ordinary JPEGs, Pillow for the rest."""

from __future__ import annotations

import io
import struct
from functools import cache

import numpy as np
import numpy.typing as npt
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from perfnb.data.images.crops import Box

Pixels = npt.NDArray[np.uint8]

SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm avif jp2 heic heif".split()
)
ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    struct.error,
    Image.DecompressionBombError,
    RuntimeError,
)
"""What the decoders raise for damaged bytes; the last is AVIF's."""

# Pillow's other formats include some that run outside programs. HEIF needs a plugin.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PILLOW_BYTES = 11
"""A pixel's, at the worst moment: two of Pillow's images and the array."""


class Picture:
    """An image whose header has been read. `width` and `height` are those of it upright."""

    def __init__(self, data: bytes, turbo: bool = True) -> None:
        self._data = data
        self._image: Image.Image | None = None
        self.is_jpeg = data[:3] == b"\xff\xd8\xff"
        size = _ordinary_jpeg_size(data) if turbo and self.is_jpeg else None
        self._orientation = 1
        if size is None:
            self._image = _opened(data)
            size = self._image.size
            if self._image.format != "TIFF":  # which Pillow turns by itself
                # Not getexif: a PNG's decodes it all, ahead of the pixel limit.
                self._orientation = _orientation(self._image.info.get("exif"))
        self.width, self.height = size[::-1] if self._orientation > 4 else size
        self.shrink = 1

    def shrink_up_to(self, factor: float) -> None:
        """Decode a JPEG at a half, a quarter or an eighth of its size, which skips most work."""
        if self.is_jpeg and factor >= 2:
            self.shrink = 8 if factor >= 8 else 4 if factor >= 4 else 2

    def as_decoded(self, box: Box) -> Box:
        """Shrinking pads the stored right and bottom edges, which a turn may bring to the front."""
        if (shrink := self.shrink) == 1:
            return box
        x = -self.width % shrink * (self._orientation in (2, 3, 6, 7))
        y = -self.height % shrink * (self._orientation in (3, 4, 7, 8))
        left, top, right, bottom = box.left + x, box.top + y, box.right + x, box.bottom + y
        return Box(left / shrink, top / shrink, right / shrink, bottom / shrink, box.flip)

    @property
    def nbytes(self) -> int:
        """What decoding it takes."""
        each = 3 if self._image is None else _PILLOW_BYTES
        return each * self.width * self.height // self.shrink**2

    def pixels(self) -> Pixels:
        if self._image is None:
            height, width = -(-self.height // self.shrink), -(-self.width // self.shrink)
            try:
                return simplejpeg.decode_jpeg(self._data, min_height=height, min_width=width)
            except ValueError as error:
                if "premature end of data" in str(error):  # which Pillow would fill with grey
                    raise
                # Pillow tells other damage from harmless flaws, such as stray bytes.
                self._image = _opened(self._data)
        return np.asarray(self.image())

    def image(self) -> Image.Image:
        image = self._image
        assert image is not None
        if self.shrink > 1:
            image.draft(None, (image.width // self.shrink, image.height // self.shrink))
        image.load()
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("its pixels are floats or signed or 32-bit numbers, of unknown range")
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image if self._orientation == 1 else image.transpose(_TURNS[self._orientation])


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        raise ValueError("it is no image that Pillow knows" if data else "it is empty") from None


def _ordinary_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """None for one that is CMYK, turned by its EXIF tag, or odd in any other way."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second for a subsampling that it has no name for
        return None
    if colours not in ("YCbCr", "Gray", "RGB"):
        return None
    at = 2
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] != 0xDA:  # up to the scan
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at + 1] == 0xE1 and data.startswith(b"Exif", at + 4):
            return (width, height) if _orientation(data[at + 4 : end]) == 1 else None
        at = end
    return width, height


def _orientation(exif: bytes | None) -> int:
    if not exif:
        return 1
    tags = Image.Exif()
    try:
        tags.load(exif)
        found = tags.get(ExifTags.Base.Orientation, 1)
    except ERRORS:  # damaged tags are common, and leave the pixels whole
        return 1
    return int(found) if found in _TURNS else 1
