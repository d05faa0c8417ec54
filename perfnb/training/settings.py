"""The plain-valued options of `train`, checked before anything is touched."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from perfnb.errors import PerfnbError, one_of, whole_number


@dataclass
class Settings:
    epochs: int | None
    steps: int | None
    batch_size: int | None
    image_size: int | None
    lr: float | None
    accumulate: int
    precision: str
    seed: int | None
    prefetch: str | bool | int
    cache: bool
    kernels: str | bool
    plain: bool
    log_every: int
    scheduler_interval: str
    directions: Mapping[str, str]
    workers: int | None = None
    threads: int | None = None
    channels_last: bool = False
    fused: bool = False
    freeze_gc: bool = False
    compile: bool = False
    augment: bool = False

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Settings:
        """From all of `train`'s keywords."""
        found = {field.name: keywords[field.name] for field in fields(cls)}
        if found["directions"] is None:
            found["directions"] = {}
        return cls(**found)

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "batch_size", "image_size", "threads"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name)))
        self.accumulate = whole_number("accumulate", self.accumulate)
        self.log_every = whole_number("log_every", self.log_every)
        if self.workers is not None:
            self.workers = whole_number("workers", self.workers, 0)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, 0)
            if self.seed >= 2**32:
                raise PerfnbError(f"seed is {self.seed}; give one below 2**32, as NumPy requires.")
        if self.lr is not None:
            if not isinstance(self.lr, numbers.Real) or not 0 <= float(self.lr) < math.inf:
                raise PerfnbError(f"lr is {self.lr!r}; give a number of at least 0, such as 1e-3.")
            self.lr = float(self.lr)
        one_of("precision", self.precision, ("float32", "bfloat16"))
        for name in ("cache", "plain", "channels_last", "fused", "freeze_gc", "compile", "augment"):
            one_of(name, getattr(self, name), (True, False))
        one_of("kernels", self.kernels, ("auto", True, False))
        one_of("scheduler_interval", self.scheduler_interval, ("auto", "step", "epoch"))
        if self.prefetch != "auto" and not isinstance(self.prefetch, bool):
            if not isinstance(self.prefetch, numbers.Integral) or self.prefetch < 0:
                raise PerfnbError(f"prefetch is {self.prefetch!r}; use 'auto', False or a depth.")
            self.prefetch = int(self.prefetch) or False
        if not isinstance(self.directions, Mapping):
            raise PerfnbError("directions must be a dict, such as {'f1': 'max'}.")
        self.directions = {str(name): value for name, value in self.directions.items()}
        for name, direction in self.directions.items():
            one_of(f"The direction of {name!r}", direction, ("min", "max"))
        if self.plain:
            if self.kernels is True or self.prefetch not in ("auto", False):
                raise PerfnbError(
                    "plain means no prefetch and no kernels; ask for one or the other."
                )
            self.prefetch = self.cache = self.kernels = False
        if self.compile:
            if self.kernels is True:
                raise PerfnbError("torch.compile brings its own kernels; ask for one or the other.")
            self.kernels = False
