"""Stack samples wait here until the reader knows what their moment was."""

from __future__ import annotations

from collections.abc import Callable

from perfnb.loops.manual_batching import Sampled

Keep = Callable[[str, int, float], None]
"""Takes a phase, a stack and its seconds."""
_MAX_WAITING = 2000


class Pile:
    def __init__(self, keep: Keep) -> None:
        self.samples: Sampled = []
        self._keep = keep

    def add(self, samples: Sampled) -> None:
        self.samples += samples
        if len(self.samples) > _MAX_WAITING:
            sums: dict[int, float] = {}
            for stack, seconds in self.samples:
                sums[stack] = sums.get(stack, 0) + seconds
            self.samples = list(sums.items())

    def take(self) -> Sampled:
        samples, self.samples = self.samples, []
        return samples

    def place(self, phase: str, is_input: Callable[[int], bool] | None = None) -> None:
        for stack, seconds in self.take():
            self._keep("data" if is_input and is_input(stack) else phase, stack, seconds)
