"""Encoded bytes to upright RGB pixels: libjpeg-turbo for ordinary JPEGs, Pillow for the rest."""

from __future__ import annotations

import io
import struct
from functools import cache
from typing import NamedTuple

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
"""The errors that decoders raise for damaged bytes. AVIF's is RuntimeError."""

JPEG_START = b"\xff\xd8\xff"

# Some of Pillow's other formats run external programs. HEIF needs a plugin.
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
"""Peak bytes per pixel while Pillow decodes: two of its images, and the array."""
_GREY, _FAINT = 128, 32
"""The background for transparent images, and the least contrast that is visible against it."""


class Levels(NamedTuple):
    """The 16-bit values that become 0 and 255."""

    black: int
    white: int
    clips: bool
    """True if the user gave the range. Otherwise a value above `white` is an error."""


class Picture:
    """An image whose header has been read. `width` and `height` are after EXIF rotation."""

    def __init__(self, data: bytes, turbo: bool = True, levels: Levels | None = None) -> None:
        self._data, self._levels = data, levels
        self._image: Image.Image | None = None
        self.is_jpeg = data.startswith(JPEG_START)
        size = _ordinary_jpeg_size(data) if turbo and self.is_jpeg else None
        self._orientation = 1
        if size is None:
            self._image = _opened(data)
            size = self._image.size
            if self._image.format != "TIFF":  # Pillow rotates TIFFs itself
                # For a PNG, getexif would decode all pixels before the size limit is checked.
                self._orientation = _orientation(self._image.info.get("exif"))
        self.width, self.height = size[::-1] if self._orientation > 4 else size
        self.shrink = 1

    def shrink_up_to(self, factor: float) -> None:
        """Decode a JPEG at a half, a quarter or an eighth of its size, which skips most work."""
        if self.is_jpeg and factor >= 2:
            self.shrink = 8 if factor >= 8 else 4 if factor >= 4 else 2

    def as_decoded(self, box: Box) -> Box:
        """Map `box` to the shrunk image, whose padding a rotation may move to the top or left."""
        if (shrink := self.shrink) == 1:
            return box
        x = -self.width % shrink * (self._orientation in (2, 3, 6, 7))
        y = -self.height % shrink * (self._orientation in (3, 4, 7, 8))
        left, top, right, bottom = box.left + x, box.top + y, box.right + x, box.bottom + y
        return Box(left / shrink, top / shrink, right / shrink, bottom / shrink, box.flip)

    @property
    def nbytes(self) -> int:
        """The peak memory needed to decode the image."""
        each = 3 if self._image is None else _PILLOW_BYTES
        return each * self.width * self.height // self.shrink**2

    @property
    def is_deep_grey(self) -> bool:
        """Whether it has one channel of more than 8 bits."""
        return self._image is not None and self._image.mode.startswith(("I", "F"))

    @property
    def is_deep_colour(self) -> bool:
        """Whether it has several channels of 16 bits, of which Pillow reads the top 8."""
        image = self._image
        if image is None or image.format not in ("PNG", "TIFF") or self.is_deep_grey:
            return False
        return any(";16" in str(tile[3]) for tile in image.tile)  # type: ignore[attr-defined]

    def deep_values(self) -> npt.NDArray[np.uint16]:
        image = self._image
        assert image is not None
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("its pixels are floats or signed or 32-bit numbers, of unknown range")
        return np.asarray(image).astype(np.uint16, copy=False)

    def pixels(self) -> Pixels:
        if self._image is None:
            height, width = -(-self.height // self.shrink), -(-self.width // self.shrink)
            try:
                return simplejpeg.decode_jpeg(self._data, min_height=height, min_width=width)
            except ValueError as error:
                if "premature end of data" in str(error):  # Pillow would fill it with grey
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
        if self.is_deep_grey:  # `convert` would clip the values at 255
            image = Image.fromarray(_in_8_bits(self.deep_values(), self._levels))
        elif image.has_transparency_data and not _has_fourth_band(image):
            image = _on_background(image.convert("RGBA"))
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image if self._orientation == 1 else image.transpose(_TURNS[self._orientation])


def _in_8_bits(values: npt.NDArray[np.uint16], levels: Levels | None) -> Pixels:
    peak = int(values.max())
    if levels is None and peak >= 1 << 14:
        levels = Levels(0, 65535, clips=False)
    if levels is None or (peak > levels.white and not levels.clips):
        raise ValueError(
            f"its 16-bit values go up to {peak:,}, unlike those of the images that were sampled, "
            "so perfnb.images needs a value_range"
        )
    table = np.interp(np.arange(peak + 1), levels[:2], (0, 255)).round().astype(np.uint8)
    return table[values]


def _has_fourth_band(image: Image.Image) -> bool:
    """Pillow takes a TIFF's fourth band, such as infrared, for alpha even if no tag says so."""
    tags = getattr(image, "tag_v2", None)
    return tags is not None and ExifTags.Base.ExtraSamples not in tags


def _on_background(image: Image.Image) -> Image.Image:
    """Flatten onto grey, which shows dark and light strokes, or onto white if they are grey."""
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == most:  # a constant alpha may be just an unused byte
        return image
    counts = np.reshape(image.histogram(alpha), (4, 256))[:3]
    shown = np.flatnonzero(counts.any(0))
    shade = 255 if np.abs(shown - _GREY).max() < _FAINT else _GREY
    background = Image.new("RGB", image.size, (shade,) * 3)
    background.paste(image, mask=alpha)
    return background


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
    """Return a JPEG's size, or None if it needs Pillow, as CMYK and rotated images do."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: an unknown chroma subsampling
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
