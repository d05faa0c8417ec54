"""From `train`'s keywords to a job that is ready to run on a Ray cluster."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from perfnb.data.iterables import length
from perfnb.distributed.ray.cluster import check_address, joined
from perfnb.distributed.sharding import can_be_sharded
from perfnb.errors import PerfnbError, whole_number
from perfnb.options import Options
from perfnb.records.record import Record
from perfnb.training.inputs import Inputs
from perfnb.training.job import make_job

if TYPE_CHECKING:
    from perfnb.distributed.ray.driver import Driver

DEFAULT_RANKS = 2


@contextmanager
def on_ray(address: str, options: Options, record: Record) -> Iterator[Driver]:
    """Build the job on the driver, so that mistakes are reported before any worker starts."""
    check_address(address)
    model, workers, device = options.model, options.workers, str(options.device)
    ranks = whole_number("workers", DEFAULT_RANKS if workers is None else workers)
    if device not in ("auto", "cpu", "cuda"):
        raise PerfnbError(f"device is {device!r}; Ray picks the GPUs, so use auto, cpu or cuda.")
    with joined(address):
        from perfnb.distributed.ray.driver import Driver

        first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        here = replace(options, workers=None, device="cpu" if first is None else first.device)
        job = make_job(here, partial(_planned, ranks))
        record.name = record.name or job.config["model"]
        job.config |= {"ranks": ranks, "ray": True}
        record.config = job.config
        record.planned_steps, record.planned_epochs = job.planned_steps, job.epochs
        yield Driver(job, record, ranks, device)


def _planned(ranks: int, inputs: Inputs) -> tuple[Inputs, int | None]:
    for name, source in (("data", inputs.train), ("val", inputs.val)):
        if source is not None and not can_be_sharded(source):
            raise PerfnbError(
                f"{name} can only be iterated, so Ray's workers cannot share it out; pass a path, "
                "a Dataset with a length, or a list of batches."
            )
    batches = length(inputs.train)
    return inputs, batches and math.ceil(batches / ranks)
