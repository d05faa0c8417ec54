"""Where a step ends when several optimizers take turns."""

from __future__ import annotations

from collections.abc import Collection

_MAX_OPTIMIZERS = 32
"""A loop that makes a new optimizer each time would otherwise never end a step."""


def joins_step(optimizer: int, stepped: Collection[int]) -> bool:
    """Whether it adds to the latest step, in place of making the next.

    `stepped` are the optimizers of that step, and none once a loader has been asked for a batch.
    """
    return 0 < len(stepped) <= _MAX_OPTIMIZERS and optimizer not in stepped
