"""Warnings about the user's data, which point at the user's own line."""

from __future__ import annotations

import inspect
import warnings


def warn(message: str) -> None:
    """Warn, pointing at the nearest calling line outside perfnb."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("perfnb."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
