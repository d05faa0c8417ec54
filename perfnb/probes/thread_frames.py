"""Reads the frames of a thread that is running, without crashing Python 3.11.

There, making a frame's object or its locals can start a collection, whose callbacks can give up the
GIL. The thread then returns from the frame, and the rest of the call writes to freed memory.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import call, methodcaller
from types import FrameType
from typing import Any


def stack_of(ident: int | None) -> list[FrameType]:
    """A thread's frames, innermost first, or none if it has ended. Do not follow `f_back`."""
    top = map(methodcaller("get", ident), map(call, [sys._current_frames]))
    outwards = takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))
    return _uncollected(partial(list, outwards))


def f_locals(frame: FrameType) -> dict[str, Any]:
    return _uncollected(partial(getattr, frame, "f_locals"))


def _uncollected(work: Callable[[], Any]) -> Any:
    """Run `work` with the collector off. `work` and these steps are all C calls, so no other thread
    can run in between, see the collector off, or have its own `gc.disable()` undone."""
    restore: list[Callable[[], None]] = []
    remember = partial(restore.extend, compress([gc.enable], map(call, [gc.isenabled])))
    steps: Any = remember, gc.disable, work, partial(list, map(call, restore))
    return list(map(call, steps))[2]
