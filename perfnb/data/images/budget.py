"""One memory budget for stages that run side by side."""

from __future__ import annotations

from collections.abc import Sequence


class Budget:
    """Half is reserved for the stages in equal parts, and the rest is shared.

    A stage that holds nothing may always take one item, so no size can stop the flow. What is held
    therefore stays within the budget plus one item a stage. The caller holds the lock.
    """

    def __init__(self, max_bytes: int, stages: Sequence[str]) -> None:
        self._reserved = max_bytes // (2 * len(stages))
        self._shared = max_bytes - self._reserved * len(stages)
        self.held = dict.fromkeys(stages, 0)

    def take(self, stage: str, nbytes: int) -> bool:
        """Whether there was room."""
        held, reserved = self.held, self._reserved
        wanted = held[stage] + nbytes
        if held[stage] and wanted > reserved:
            lent = sum(n - reserved for s, n in held.items() if n > reserved and s != stage)
            if wanted - reserved > self._shared - lent:
                return False
        held[stage] = wanted
        return True

    def give_back(self, stage: str, nbytes: int) -> None:
        self.held[stage] -= nbytes
