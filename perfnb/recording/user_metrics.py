"""`perfnb.log`: the user's own metrics."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from perfnb.errors import PerfnbError

_inbox: ContextVar[dict[str, Any] | None] = ContextVar("perfnb_metrics", default=None)


def log(**metrics: Any) -> None:
    """Record numbers or one-element tensors for the current batch. Does nothing outside a run.

    They are averaged like the loss. During validation their names get the prefix `val/`.
    """
    inbox = _inbox.get()
    if inbox is None:
        return
    for name, value in metrics.items():
        if isinstance(value, numbers.Real):
            inbox[name] = float(value)
        elif hasattr(value, "shape") and math.prod(value.shape) == 1:
            is_tensor = hasattr(value, "detach")
            inbox[name] = value.detach().reshape(()) if is_tensor else float(value.item())
        else:
            raise PerfnbError(
                f"The metric {name!r} is a {type(value).__name__}; log one number, such as a mean."
            )


@contextmanager
def collecting(inbox: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """What `log` is given within the block lands in the dict that this yields."""
    inbox = {} if inbox is None else inbox
    token = _inbox.set(inbox)
    try:
        yield inbox
    finally:
        _inbox.reset(token)
