"""Chooses the crop box for each image."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

CENTRE_SHARE = 224 / 256
MIN_AREA = 0.08
MAX_RATIO = 4 / 3
_ATTEMPTS = 10


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    flip: bool


def centre_box(width: int, height: int) -> Box:
    side = CENTRE_SHARE * min(width, height)
    return _centred(width, height, side, side, False)


def random_box(width: int, height: int, seed: int, epoch: int, position: int) -> Box:
    """Draw a box like torchvision's RandomResizedCrop, seeded for this sample and epoch."""
    draw = random.Random(seed << 96 | epoch << 48 | position).random
    flip = draw() < 0.5
    for _ in range(_ATTEMPTS):
        area = width * height * (MIN_AREA + (1 - MIN_AREA) * draw())
        ratio = MAX_RATIO ** (2 * draw() - 1)
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(draw() * (width - w + 1)), int(draw() * (height - h + 1))
            return Box(float(left), float(top), float(left + w), float(top + h), flip)
    return _centred(
        width, height, min(width, height * MAX_RATIO), min(height, width * MAX_RATIO), flip
    )


def _centred(width: int, height: int, w: float, h: float, flip: bool) -> Box:
    return Box((width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2, flip)
