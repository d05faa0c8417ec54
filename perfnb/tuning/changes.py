"""What `tune` can try next: each speed-up's candidates, given how the job runs now."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfnb.options import OFF, as_keywords
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.gpu import NEEDS_CUDA, CudaSpeedup
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target

GPU_ROW = "GPU speed-ups"


@dataclass(frozen=True)
class Change:
    name: str
    options: dict[str, Any]
    effect: Effect
    caveat: str = ""
    blind_spot: str = ""


Proposal = list[Change] | str
"""The changes to try, or why there are none."""


def bundle(changes: list[Change]) -> Change:
    """Several changes as one, for when there is no time to try each."""
    options = {name: value for change in changes for name, value in change.options.items()}
    effect = max((change.effect for change in changes), key=list(Effect).index)
    caveat = "; ".join(change.caveat for change in changes if change.caveat)
    blind_spot = "; ".join(change.blind_spot for change in changes if change.blind_spot)
    name = " + ".join(change.name for change in changes)
    return Change(name, options, effect, caveat, blind_spot)


class Changes:
    """`held` are the speed-ups that the user has set. `barred` says why an effect is not tried.

    `requested` are tried in spite of that. In a reason, `{keyword}` stands for such a request.
    """

    def __init__(
        self,
        held: Collection[str],
        barred: Mapping[Effect, str],
        requested: Mapping[str, Any] | None = None,
    ) -> None:
        self._held, self._barred, self._requested = held, barred, requested or {}

    def propose(self, target: Target, profile: Profile) -> dict[str, Proposal]:
        """By title, with what the findings point at first."""
        found: dict[str, Proposal] = {}
        last: list[Change] = []
        profile = replace(profile, requested=self._requested)
        for speedup in sorted(SPEEDUPS.values(), key=lambda s: -s.priority(profile)):
            row, is_barred = speedup.row(target), self._is_barred(speedup)
            if isinstance(speedup, CudaSpeedup) and target.device.type != "cuda":
                found[GPU_ROW] = NEEDS_CUDA
            elif speedup.name in self._held:
                found[row] = f"you set {speedup.name}"
            elif isinstance(values := speedup.candidates(target, profile), str):
                found[row] = values
            elif is_barred:
                keyword = as_keywords({speedup.name: values[0]})
                found[row] = self._barred[speedup.effect].replace("{keyword}", keyword)
            else:
                found[row] = self._changes(speedup, values, target)
            if speedup.name not in self._held and not is_barred:
                last += self._changes(speedup, speedup.last_candidates(target, profile), target)
        return {**found, "last": last}

    def best_barred(self, target: Target, profile: Profile) -> tuple[Speedup | None, float]:
        """The speed-up that promises most among those that are barred, and its rough gain."""
        gains = {
            speedup: speedup.potential(target, profile)
            for speedup in SPEEDUPS.values()
            if self._is_barred(speedup) and not isinstance(speedup.candidates(target, profile), str)
        }
        return max(gains.items(), key=lambda item: item[1], default=(None, 1.0))

    def _is_barred(self, speedup: Speedup) -> bool:
        return speedup.effect in self._barred and speedup.name not in self._requested

    def _changes(self, speedup: Speedup, values: list[Any], target: Target) -> list[Change]:
        displaced = {name: OFF[name] for name in speedup.displaces if name not in self._held}
        about = speedup.effect, speedup.caveat(target) if values else "", speedup.blind_spot
        return [
            Change(speedup.label(value), {speedup.name: value, **displaced}, *about)
            for value in values
        ]
