"""Keep a DataLoader's workers alive between epochs, so that they start only once."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from perfnb.data.datasets import changed_copy
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target
from perfnb.speedups.workers import workers_now


class PersistentWorkers(Speedup):
    name, title = "persistent_workers", "persistent workers"
    effect, finding = Effect.LOADING, "input"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        loader = target.loaders[0] if target.loaders else None
        if not (isinstance(loader, DataLoader) and workers_now(target, profile)):
            return "the loader has no workers"
        if loader.persistent_workers:
            return "they are persistent already"
        return profile.why_loading_is_fine() or [True]

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        return target.adapting_loaders(self.name, partial(changed_copy, persistent_workers=True))

    def snippet(self, target: Target, value: Any) -> str:
        code = 'vars({loader})["persistent_workers"] = True  # or give that to DataLoader'
        return target.for_each("loader", code)

    def caveat(self, target: Target) -> str:
        return "keeps the workers' copies of the dataset, so they miss changes between epochs"
