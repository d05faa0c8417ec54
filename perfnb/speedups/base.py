"""What a speed-up provides. `train`, `tune` and the findings use nothing else of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch

from perfnb.records.diagnosis import Finding
from perfnb.speedups.target import Target

NEGLIGIBLE = 0.03
"""A phase with less than this share of a step is not worth speeding up."""


class Effect(StrEnum):
    """What a speed-up may do to the result of training."""

    EXACT = "exact"
    """The same bits."""
    ROUNDING = "rounding"
    """The same mathematics and random draws."""
    LOADING = "loading"
    """The user's loading code runs earlier or elsewhere, so its random draws may differ."""
    PRECISION = "precision"
    COMPILE = "compile"


@dataclass(frozen=True)
class Profile:
    """How the job runs now, with the speed-ups in `options`."""

    step: float
    """In seconds."""
    shares: Mapping[str, float]
    """Of a step, by phase."""
    options: Mapping[str, Any] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    epoch_steps: int | None = None
    loading_calls_a_model: bool = False
    own_threads: int = field(default_factory=lambda: torch.get_num_threads())
    """Torch's thread count without any speed-up."""
    has_autocast: bool = False
    """Whether the user's own code turns autocast on."""
    shapes_vary: bool = False
    """Apart from the batch size."""
    pixels: int = 0
    """In the largest batch that a convolution was given, if that is known."""
    requested: Mapping[str, Any] = field(default_factory=dict)
    """The values that the user asked `tune` to try."""

    @property
    def is_16_bit(self) -> bool:
        return self.has_autocast or self.options.get("precision", "float32") != "float32"

    def why_loading_is_fine(self) -> str | None:
        share = self.shares["data"]
        return f"waiting for data is {share:.1%} of a step" if share < NEGLIGIBLE else None


class Speedup(ABC):
    name: str
    """Its keyword and flag, which `SpeedOptions` documents."""
    title: str
    """Its row in `tune`'s table."""
    effect: Effect
    finding: str = ""
    """The kind of finding that it mends. `tune` tries it sooner if the job has one."""
    displaces: tuple[str, ...] = ()
    """The speed-ups that `tune` turns off when it tries this one."""
    blind_spot: str = ""
    """Why a trial could miss its gain. `tune` says so if it finds none."""

    def obstacle(self, target: Target, value: Any) -> str | None:
        """Why it cannot be applied to `target`, if it cannot."""
        return None

    @abstractmethod
    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        """The values that `tune` should try next, or why there are none."""

    def last_candidates(self, target: Target, profile: Profile) -> list[Any]:
        """Values to try only after every other speed-up's candidates."""
        return []

    @abstractmethod
    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        """Turn it on for a block, and undo it however the block ends."""

    @abstractmethod
    def snippet(self, target: Target, value: Any) -> str:
        """Code to paste above the user's loop, without imports. Running it twice must be safe."""

    def caveat(self, target: Target) -> str:
        """What the user should know before turning it on."""
        return ""

    def priority(self, profile: Profile) -> float:
        return sum(finding.share for finding in profile.findings if finding.kind == self.finding)

    def potential(self, target: Target, profile: Profile) -> float:
        """A rough speed-up to expect, where the profile can tell; for those that were not tried."""
        return 1.0

    def row(self, target: Target) -> str:
        """Its row in `tune`'s table when it is not tried."""
        return self.title

    def label(self, value: Any) -> str:
        return f"{self.title}={value}" if type(value) is int else self.title
