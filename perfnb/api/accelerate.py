"""`perfnb.accelerate`."""

from __future__ import annotations

from typing import TypeVar, cast

from torch import nn

from perfnb.errors import PerfnbError, one_of
from perfnb.fusion.planning import accelerated

M = TypeVar("M", bound=nn.Module)


def accelerate(model: M, *, kernels: str | bool = "auto", display: bool = True) -> M:
    """A module that computes what `model` does, on the Numba kernels and channels-last.

    The two share parameters, buffers, hooks and mode, and `model` itself still runs as written. If
    there is nothing to replace, the result is `model`.

    Args:
        kernels: `"auto"` uses each change where a fixed rule for the shape expects a gain, and
            checks each kernel against torch first. True uses them all, unchecked.
        display: Print a line on what was found.
    """
    if not isinstance(model, nn.Module):
        raise PerfnbError(f"model is a {type(model).__name__}; give an instance of nn.Module.")
    one_of("kernels", kernels, ("auto", True))
    fast, report = accelerated(model, forced=kernels is True)
    if display:
        print(f"perfnb: {report}")
    return cast(M, fast)
