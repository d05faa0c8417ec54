"""What `tune` can try next: each speed-up's candidates, given how the job runs now."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from perfnb.options import OFF
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target

ON_REQUEST = {
    Effect.PRECISION: "it changes the numbers; precision='bfloat16' tries it",
    Effect.COMPILE: "it costs start-up time; compile=True tries it",
}


@dataclass(frozen=True)
class Change:
    name: str
    options: dict[str, Any]
    effect: Effect
    caveat: str = ""


Proposal = list[Change] | str
"""The changes to try, or why there are none."""


class Changes:
    """`given` are the speed-ups that the user set: those on request are tried, the rest held."""

    def __init__(self, target: Target, given: Collection[str]) -> None:
        self.target, self._given = target, given
        self.held = [name for name in given if SPEEDUPS[name].effect not in ON_REQUEST]

    def propose(self, profile: Profile) -> dict[str, Proposal]:
        """By title, with what the findings point at first."""
        found: dict[str, Proposal] = {}
        last: list[Change] = []
        for speedup in sorted(SPEEDUPS.values(), key=lambda s: -s.priority(profile)):
            if speedup.name in self.held:
                found[speedup.title] = f"you set {speedup.name}"
            elif speedup.effect in ON_REQUEST and speedup.name not in self._given:
                found[speedup.title] = ON_REQUEST[speedup.effect]
            else:
                values = speedup.candidates(self.target, profile)
                tried = values if isinstance(values, str) else self._changes(speedup, values)
                found[speedup.title] = tried
                last += self._changes(speedup, speedup.last_candidates(self.target, profile))
        return {**found, "last": last}

    def _changes(self, speedup: Speedup, values: list[Any]) -> list[Change]:
        displaced = {name: OFF[name] for name in speedup.displaces if name not in self.held}
        caveat = speedup.caveat(self.target)
        return [
            Change(speedup.label(value), {speedup.name: value, **displaced}, speedup.effect, caveat)
            for value in values
        ]
