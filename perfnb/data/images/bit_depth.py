"""Finds how many bits a data set's 16-bit images use, so that one scale serves all of them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import numpy as np

from perfnb.data.images import codecs
from perfnb.data.images.catalog import Catalog, Streams
from perfnb.data.images.codecs import Levels, Picture
from perfnb.errors import PerfnbError

_DEPTHS = (8, 10, 12, 14, 16)
_FEWEST_GREYS = 32
_IMAGES, _BYTES = 256, 64 << 20
_NAMES, _PIECES = 4096, 8
_MAY_BE_DEEP = re.compile(r"\.(png|tiff?|p[gpn]m|jp2)( in |$)", re.IGNORECASE)


def levels(path: str, parts: Iterable[Catalog | None], max_pixels: int) -> Levels | None:
    """Choose black and white from a sample of each split, or None without 16-bit grey images."""
    used, colour_peak = np.zeros(1 << 16, bool), 0
    for data in itertools.chain.from_iterable(_within_limits(_sample(p)) for p in parts if p):
        with suppress(*codecs.ERRORS):  # a damaged image is reported when its batch is due
            picture = Picture(data)
            if picture.width * picture.height > max_pixels:
                continue
            if picture.is_deep_grey:
                used[picture.deep_values()] = True
            elif picture.is_deep_colour and colour_peak < 64:
                colour_peak = max(1, colour_peak, int(picture.pixels().max()))
    if 0 < colour_peak < 64:
        raise PerfnbError(
            f"{path} has 16-bit colour images that use 14 bits or fewer, and Pillow reads only "
            "their top 8; convert them to 8 bits, or use your own Dataset."
        )
    values = np.flatnonzero(used)
    if not len(values):
        return None
    white = next(2**bits - 1 for bits in _DEPTHS if values[-1] < 2**bits)
    greys = len(np.unique(values * 255 // white))
    if greys < min(_FEWEST_GREYS, len(values) / 2):
        raise PerfnbError(
            f"The 16-bit images of {path}, with values from {values[0]:,} to {values[-1]:,}, would "
            f"keep only {greys} grey levels; give the values of black and white, as in "
            "perfnb.images(..., value_range=(low, high))."
        )
    return Levels(0, white, clips=False)


def _within_limits(images: Iterator[bytes]) -> Iterator[bytes]:
    total = 0
    for data in itertools.islice(images, _IMAGES):
        yield data
        if (total := total + len(data)) > _BYTES:
            return


def _sample(part: Catalog) -> Iterator[bytes]:
    store, generator = part.store, np.random.RandomState(0)
    if isinstance(store, Streams):
        pieces = generator.permutation(len(store.starts) - 1)[:_PIECES].tolist()
        for piece in pieces:
            with closing(store.stream(piece)) as stream:
                for _, data in itertools.islice(stream, _IMAGES // len(pieces)):
                    if data.startswith(codecs.JPEG_START):
                        return
                    yield data
        return
    for row in generator.permutation(part.rows[:: -(-len(part) // _NAMES)]).tolist():
        if _MAY_BE_DEEP.search(store.name(row)):
            with suppress(OSError):
                yield store.read(row)
