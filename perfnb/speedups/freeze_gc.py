"""Keep Python's full garbage collections off the objects that exist before the loop."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target

_FROZEN_AT_START = 1000
"""Python 3.12 freezes a few hundred objects of its own."""


def anything_frozen() -> bool:
    return gc.get_freeze_count() >= _FROZEN_AT_START


class FreezeGc(Speedup):
    name, title, effect, finding = "freeze_gc", "gc.freeze", Effect.EXACT, "gc"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if any(self.name in finding.speedups for finding in profile.findings):
            return [True]
        return "full garbage collections took no notable time"

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        # Unfreezing is all or nothing, so if the user has frozen objects, all stay frozen.
        unfreeze = not anything_frozen()
        try:
            gc.freeze()
            yield
        finally:
            if unfreeze:
                gc.unfreeze()

    def snippet(self, target: Target, value: Any) -> str:
        return "gc.collect()\ngc.freeze()  # later collections skip all that exists by now"
