"""What `tune` can try next: each speed-up's candidates, given how the job runs now."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from perfnb.options import OFF
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target


@dataclass(frozen=True)
class Change:
    name: str
    options: dict[str, Any]
    effect: Effect
    caveat: str = ""


Proposal = list[Change] | str
"""The changes to try, or why there are none."""


def bundle(changes: list[Change]) -> Change:
    """Several changes as one, for when there is no time to try each."""
    options = {name: value for change in changes for name, value in change.options.items()}
    effect = max((change.effect for change in changes), key=list(Effect).index)
    caveat = "; ".join(change.caveat for change in changes if change.caveat)
    return Change(" + ".join(change.name for change in changes), options, effect, caveat)


class Changes:
    """`held` are the speed-ups that the user has set. `barred` says why an effect is not tried."""

    def __init__(self, held: Collection[str], barred: Mapping[Effect, str]) -> None:
        self._held, self._barred = held, barred

    def propose(self, target: Target, profile: Profile) -> dict[str, Proposal]:
        """By title, with what the findings point at first."""
        found: dict[str, Proposal] = {}
        last: list[Change] = []
        for speedup in sorted(SPEEDUPS.values(), key=lambda s: -s.priority(profile)):
            if speedup.name in self._held:
                found[speedup.title] = f"you set {speedup.name}"
            elif isinstance(values := speedup.candidates(target, profile), str):
                found[speedup.title] = values
            elif speedup.effect in self._barred:
                found[speedup.title] = self._barred[speedup.effect]
            else:
                found[speedup.title] = self._changes(speedup, values, target)
            if speedup.name not in self._held and speedup.effect not in self._barred:
                last += self._changes(speedup, speedup.last_candidates(target, profile), target)
        return {**found, "last": last}

    def best_barred(self, target: Target, profile: Profile) -> tuple[Speedup | None, float]:
        """The speed-up that promises most among those that are barred, and its rough gain."""
        gains = {
            speedup: speedup.potential(target, profile)
            for speedup in SPEEDUPS.values()
            if speedup.effect in self._barred
            and not isinstance(speedup.candidates(target, profile), str)
        }
        return max(gains.items(), key=lambda item: item[1], default=(None, 1.0))

    def _changes(self, speedup: Speedup, values: list[Any], target: Target) -> list[Change]:
        displaced = {name: OFF[name] for name in speedup.displaces if name not in self._held}
        caveat = speedup.caveat(target) if values else ""
        return [
            Change(speedup.label(value), {speedup.name: value, **displaced}, speedup.effect, caveat)
            for value in values
        ]
