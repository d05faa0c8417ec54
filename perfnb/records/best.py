"""The best value of each metric."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

_KNOWN = {"loss": "min", "accuracy": "max", "top5": "max"}


@dataclass(frozen=True)
class Best:
    value: float
    step: int
    epoch: int
    direction: str


class Bests(dict[str, Best]):
    """By metric name. A metric has no best while its direction is unknown or all values are NaN."""

    def __init__(self, directions: Mapping[str, str]) -> None:
        super().__init__()
        self.directions = dict(directions)

    def direction(self, name: str) -> str | None:
        bare = name.rpartition("/")[2]
        return self.directions.get(name) or self.directions.get(bare) or _KNOWN.get(bare)

    def offer(self, name: str, value: float, step: int, epoch: int) -> None:
        direction = self.direction(name)
        if direction is None or math.isnan(value):
            return
        held = self.get(name)
        if held is None or (value < held.value if direction == "min" else value > held.value):
            self[name] = Best(value, step, epoch, direction)
