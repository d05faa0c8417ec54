"""Load in the DataLoader's worker processes, or in more or fewer of them."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader

from perfnb.data.datasets import is_stream, with_workers
from perfnb.data.images.loader import Images
from perfnb.data.iterables import check_source
from perfnb.errors import PerfnbError
from perfnb.recording.cores import physical_cores
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target

_MOST_AT_FIRST, _MOST_WAITING = 8, 16
_CODE = """
{loader}.num_workers, {loader}.prefetch_factor = %s  # or give num_workers to DataLoader
{loader}._iterator = None  # ends any persistent workers
"""


class Workers(Speedup):
    name = title = "workers"
    effect, finding = Effect.LOADING, "input"

    def obstacle(self, target: Target, value: Any) -> str | None:
        if not value:
            return None
        if not target.loaders:
            return "the loop has no DataLoader"
        if target.own_loop and isinstance(target.loaders[0], Images):
            return "perfnb.images takes its own workers"
        if why := why_no_workers(loader := target.loaders[0]):
            return why
        try:
            if isinstance(loader, DataLoader):
                check_source("data", with_workers(loader, value))
        except PerfnbError as error:
            return str(error).partition(";")[0]
        return None

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        if why := self.obstacle(target, 1) or profile.why_loading_is_fine():
            return why
        if profile.loading_calls_a_model:
            return "loading calls the model, and a worker would keep its old weights"
        causes = {finding.cause for finding in profile.findings if finding.kind == "input"}
        most = physical_cores()
        if not causes & {"python", "native"}:  # workers that mostly wait need no core of their own
            most = max(most, _MOST_WAITING)
        current, waiting = workers_now(target, profile), profile.shares["data"]
        first = 2 ** math.ceil(math.log2(max(2, waiting / max(1 - waiting, 1e-3))))
        count = min(most, profile.epoch_steps or most, 2 * current or min(_MOST_AT_FIRST, first))
        return [count] if count > current else f"there are {current} already"

    def last_candidates(self, target: Target, profile: Profile) -> list[Any]:
        """Fewer workers start sooner. They come last, because a faster step may need more."""
        if self.obstacle(target, 1) or profile.why_loading_is_fine():
            return []
        current = workers_now(target, profile)
        if "workers" in profile.options:
            return [current // 2] * (current > 1)
        return [count for count in sorted({0, current // 2}) if count < current]

    def potential(self, target: Target, profile: Profile) -> float:
        waiting = profile.shares["data"]
        return 1 / max(1 - waiting, waiting / max(2, physical_cores()))

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        """`train` gives the image loader its threads itself, as it opens the files."""

        def adapt(loader: DataLoader[Any]) -> DataLoader[Any]:
            if why := why_no_workers(loader) or self.obstacle(Target(loaders=[loader]), value):
                target.leave_out(self.name, why)
                return loader
            return with_workers(loader, value)

        return target.adapting_loaders(self.name, adapt)

    def snippet(self, target: Target, value: Any) -> str:
        if target.loaders and isinstance(target.loaders[0], Images):
            return target.for_each("loader", f"{{loader}}.workers = {value}")
        return target.for_each("loader", _CODE % f"{value}, {2 if value else None}")

    def caveat(self, target: Target) -> str:
        if target.loaders and isinstance(target.loaders[0], Images):
            return ""
        return (
            "gives each worker its own copy of the dataset, which does not see the loop's later "
            "changes, and whose random transforms draw other numbers"
        )


def why_no_workers(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader | Images):
        return "the data is not a Dataset or a DataLoader"
    if isinstance(loader, DataLoader) and is_stream(loader.dataset):
        return "the number of workers changes what an IterableDataset gives"
    return None


def workers_now(target: Target, profile: Profile) -> int:
    own = getattr(target.loaders[0], "num_workers", 0) if target.loaders else 0
    return int(profile.options.get("workers", own))
