"""Runs the user's `transform`, so that its random draws depend on the sample alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image

from perfnb.data.randomness import random_state_kept, seed_everything
from perfnb.errors import PerfnbError

Transform = Callable[[Image.Image], Any]


def applied(
    transform: Transform, image: Image.Image, key: Sequence[int] | None
) -> Image.Image | npt.NDArray[np.float32]:
    """Apply `transform`. An image is still to be resized and normalised, and floats are final.

    With a `key`, the global generators are seeded from it for the call, and then restored.
    """
    with nullcontext() if key is None else random_state_kept():
        if key is not None:
            seed_everything(int(np.random.SeedSequence(key).generate_state(1)[0]), cpu_only=True)
        result = transform(image)
    if isinstance(result, torch.Tensor):
        result = result.detach().cpu()
        if result.is_floating_point():
            result = result.float()
        elif result.ndim == 3:
            result = result.permute(1, 2, 0).squeeze(2)
        result = result.numpy()
    if isinstance(result, np.ndarray):
        if result.dtype.kind == "f" and result.ndim:
            return result.astype(np.float32, copy=False)
        if result.dtype == np.uint8 and result.ndim > 1 and result.shape[2:] in ((), (3,)):
            result = Image.fromarray(result)
    if not isinstance(result, Image.Image):
        raise PerfnbError(
            f"transform returned a {type(result).__name__} that is no image; return a PIL image, "
            "8-bit RGB pixels, or a tensor of floats."
        )
    return result.convert("RGB")


def name(transform: Any) -> str:
    """Name the transform without its arguments, which may hold secrets."""
    own = getattr(transform, "__name__", None) or type(transform).__name__
    steps = getattr(transform, "transforms", None)
    return f"{own}({', '.join(map(name, steps))})" if isinstance(steps, list | tuple) else own
