"""The wording that the readers of arrays and images share in their warnings and errors."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence

from perfnb.errors import PerfnbError


def warn(message: str) -> None:
    """Warn, pointing at the nearest calling line outside perfnb."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("perfnb."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def unreadable(path: object, why: object) -> PerfnbError:
    return PerfnbError(f"Cannot read {path} ({why}); download or copy it again.")
