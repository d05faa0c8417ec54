"""The defaults of `perfnb.images`, and the checks of its arguments."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import numpy as np

from perfnb.data.images.codecs import Levels
from perfnb.data.images.decoder import Decoder
from perfnb.errors import PerfnbError, one_of, whole_number
from perfnb.memory.limits import check_room, memory
from perfnb.recording.cores import available_cores

IMAGE_SIZE = 224
MEAN = (123.675, 116.28, 103.53)
STD = (58.395, 57.12, 57.375)
MAX_PIXELS = 80_000_000
MAX_WORKERS = 256
_MOST_AUTO_WORKERS = 16
"""Each image holds the GIL for a few percent of its time, so more threads would only wait."""


def path(value: Any) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise PerfnbError(f"path is {value!r:.40}; give the path of a folder or of one shard.")
    return value


def workers(value: Any) -> int:
    if isinstance(value, str) and value == "auto":
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # set by torchrun
        share = available_cores() // max(1, int(ranks) if ranks.isdecimal() else 1)
        return max(1, min(share, _MOST_AUTO_WORKERS))
    if (count := whole_number("workers", value, 0)) > MAX_WORKERS:
        raise PerfnbError(f"workers is {count}; give at most {MAX_WORKERS}, or 'auto'.")
    return count


def max_bytes(value: Any) -> int:
    return memory().available_bytes // 4 if value is None else whole_number("max_bytes", value)


def recipe(
    image_size: Any = IMAGE_SIZE,
    mean: Any = MEAN,
    std: Any = STD,
    max_pixels: Any = MAX_PIXELS,
    skip_errors: Any = False,
) -> Decoder:
    one_of("skip_errors", skip_errors, (True, False))
    means, stds = channels("mean", mean), channels("std", std)
    if min(stds) <= 0:
        raise PerfnbError(f"std is {std!r}; give numbers above 0, or 1 for no scaling.")
    if 0 < max(means) < 1 or max(stds) < 1:
        raise PerfnbError(
            "mean and std apply to values of 0 to 255, and these look meant for 0 to 1; multiply "
            "both by 255."
        )
    size, limit = whole_number("image_size", image_size), whole_number("max_pixels", max_pixels)
    return Decoder(size, means, stds, limit, skip_errors)


def channels(name: str, value: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        values = np.broadcast_to(np.asarray(value, np.float64).ravel(), 3)
        if np.isfinite(values).all():
            return tuple(values.tolist())
    raise PerfnbError(f"{name} is {value!r:.60}; give one number, or one for each of R, G and B.")


def value_range(value: Any) -> Levels | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise PerfnbError(f"value_range is {value!r:.40}; give two numbers, such as (0, 4095).")
    black = whole_number("The start of value_range", value[0], 0)
    return Levels(black, whole_number("The end of value_range", value[1], black + 1), clips=True)


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise PerfnbError(f"{name} is {value!r:.40}; give a function of one argument.")


def check_fits(batch_size: int, decoder: Decoder) -> None:
    check_room("One batch", batch_size * decoder.nbytes, "use a smaller batch_size or image_size")
