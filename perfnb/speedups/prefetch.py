"""Load the next batches on a thread while the model computes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader

from perfnb.data.auto_prefetch import is_safe_on_a_thread
from perfnb.data.images.loader import Images
from perfnb.data.prefetch import Prefetcher
from perfnb.speedups.base import Effect, Profile, Speedup
from perfnb.speedups.target import Target


class Prefetch(Speedup):
    name = title = "prefetch"
    effect, finding = Effect.LOADING, "input"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        source = target.loaders[0] if target.loaders else None
        if source is None:
            return "the loop has no DataLoader"
        if isinstance(source, Images) and profile.options.get("workers", source.workers):
            return "the images are loaded ahead by stages of their own"
        if target.own_loop and not isinstance(source, DataLoader):
            return "the loop has no DataLoader"
        if isinstance(source, Prefetcher):
            return "the data has its own prefetch stage"
        if why := profile.why_loading_is_fine():
            return why
        if profile.loading_calls_a_model:
            return "loading calls the model, so batches loaded ahead would see older weights"
        return [8 if profile.options.get("prefetch") else 2]

    def priority(self, profile: Profile) -> float:
        """Ahead of workers, unless there is more loading than one thread can hide."""
        return super().priority(profile) + 1e-6 * (profile.shares["data"] <= 0.5)

    def potential(self, target: Target, profile: Profile) -> float:
        return 1 / max(profile.shares["data"], 1 - profile.shares["data"])

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        # The user's loop may leave an epoch early, and then no thread is safe by construction.
        depth = (0 if target.own_loop else value) if value == "auto" else value
        return target.setting("prefetch", 2 if depth is True else depth)

    def snippet(self, target: Target, value: Any) -> str:
        device = "" if target.device.type == "cpu" else f", device={str(target.device)!r}"
        code = f"{{loader}} = perfnb.prefetch({{loader}}, depth={value}{device})"
        return target.for_each("loader", code)

    def caveat(self, target: Target) -> str:
        if target.loaders and is_safe_on_a_thread(target.loaders[0]):
            return ""
        return (
            "runs your loading code on a thread, earlier, so that code must share no buffer, "
            "random generator or connection with the step"
        )
