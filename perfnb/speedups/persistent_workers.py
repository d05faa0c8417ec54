"""Keep a DataLoader's workers alive between epochs, so that they start only once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader

from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target
from perfnb.speedups.workers import changed, workers_now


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

    @contextmanager
    def apply(self, target: Target, value: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for loader in target.loaders:
                if isinstance(loader, DataLoader) and not loader.persistent_workers:
                    stack.enter_context(changed(loader, persistent_workers=True, _iterator=None))
            yield

    def snippet(self, target: Target, value: Any) -> str:
        code = 'vars({loader})["persistent_workers"] = True  # or give that to DataLoader'
        return target.for_each("loader", code)

    def caveat(self, target: Target) -> str:
        return "keeps the workers' copies of the dataset, so they miss changes between epochs"
