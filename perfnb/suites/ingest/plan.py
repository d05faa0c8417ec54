"""Checks the arguments of `bench ingest`, and chooses the sizes to time."""

from __future__ import annotations

import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from perfnb.data.images.decoder import BadImage, without_remedy
from perfnb.data.images.loader import Images
from perfnb.errors import PerfnbError, one_of, whole_number
from perfnb.suites.ingest import samples
from perfnb.suites.ingest.contenders import BATCH_SIZE

PER_FILE = (1, 32, 512, 8192)
EPOCH_SIZES = (512, 8192)
CPU_MODEL_EPOCH_SIZE = 64
"""It is small because ResNet-50 trains on only a few images a second on a CPU."""
_DEFAULT_BYTES = 512 << 20
"""The most bytes in a default epoch, so that a folder of large photos takes only minutes."""


@dataclass(frozen=True)
class Plan:
    own: Images | None
    """The user's images."""
    epoch_sizes: list[int]
    consumer: str
    max_bytes: int | None
    ray: str | None

    def samples(self, count: int) -> Iterator[samples.Sample]:
        if self.own is not None:
            return samples.samples_of(self.own, count)
        return itertools.islice(itertools.cycle(samples.made_samples()), count)

    def explain(self, error: BadImage, count: int) -> PerfnbError:
        """Return an error that names the user's file, where `error` names a temporary copy."""
        if self.own is not None:
            try:
                for _ in samples.at_most(self.own, count):
                    pass
            except BadImage as original:
                error = original
        return PerfnbError(f"{without_remedy(str(error))}; replace or remove it.")

    def describe(self) -> dict[str, Any]:
        return {
            "data": "made JPEGs" if self.own is None else self.own.path,
            "consumer": self.consumer,
            "max_bytes": self.max_bytes,
            "ray": self.ray,
        }


def file_sizes(epoch_size: int) -> list[int]:
    return sorted({min(size, epoch_size) for size in PER_FILE})


def plan(
    path: str | os.PathLike[str] | None,
    epoch_size: Any,
    consumer: str,
    max_bytes: int | None,
    ray: str | None,
    device: torch.device,
) -> Plan:
    one_of("consumer", consumer, ("nothing", "resnet50"))
    if ray is not None and not (isinstance(ray, str) and ray):
        raise PerfnbError(f"ray is {ray!r:.40}; give a cluster's address, or 'auto'.")
    max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes)
    own = None if path is None else samples.opened(path, batch_size=BATCH_SIZE)
    first = Plan(own, [], consumer, max_bytes, ray).samples(BATCH_SIZE)
    each = max(1.0, statistics.fmean(len(data) for data, _ in first))
    if epoch_size is not None:
        listed = isinstance(epoch_size, Iterable) and not isinstance(epoch_size, str)
        given = (list(epoch_size) or [None]) if listed else [epoch_size]
        sizes = [whole_number("epoch_size", size) for size in given]
    elif consumer != "nothing" and device.type == "cpu":
        sizes = [CPU_MODEL_EPOCH_SIZE]
    else:
        most = max(2, int(_DEFAULT_BYTES / each) // BATCH_SIZE) * BATCH_SIZE
        sizes = [min(size, most) for size in EPOCH_SIZES]
    folder = tempfile.gettempdir()
    if (needed := 1.2 * each * max(sizes)) > shutil.disk_usage(folder).free:
        raise PerfnbError(
            f"{max(sizes):,} images need {needed / 1e9:.1f} GB in {folder}, which has less; give a "
            "smaller epoch_size, or set TMPDIR."
        )
    return Plan(own, sorted(set(sizes)), consumer, max_bytes, ray)
