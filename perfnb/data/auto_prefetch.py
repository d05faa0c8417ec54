"""`prefetch="auto"`: a thread only where it cannot change the run, and only if it is faster.

Watching batches cannot show that the user's loading code is safe on a thread. It may reuse a
buffer, read what the step writes, or share a generator with the model, and start to do so at any
step. So safety is decided from the source's type alone, and timing only decides whether it pays.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils import data

from perfnb.analysis.compare.verdict import wins_short_trial
from perfnb.data.arrays import ArrayBatches

WATCHED = 3
"""Batches loaded inline before anything is decided, not counting each epoch's first."""
TRIAL = 10
"""Batches timed with a thread, and then without, unless loading is negligible."""
_SETTLE = 3  # batches before each trial, while the queue fills or drains
_NEGLIGIBLE_SHARE = 0.03
_NEGLIGIBLE_SECONDS = 100e-6


def is_safe_on_a_thread(source: Any) -> bool:
    """Whether loading runs none of the user's code in this process, and reads none of its state.

    A list or a TensorDataset does not qualify, since the step may write to its tensors.
    """
    if type(source) is not data.DataLoader:
        return type(source) is ArrayBatches
    sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
    is_stream = isinstance(source.dataset, data.IterableDataset)  # which has no sampler
    return source.num_workers > 0 and (is_stream or _is_fixed_at_the_start(sampler))


def _is_fixed_at_the_start(sampler: Any) -> bool:
    """Whether the sampler draws its whole order with the first batch, which is loaded inline."""
    if type(sampler) is data.BatchSampler:
        return _is_fixed_at_the_start(sampler.sampler)
    if type(sampler) is data.RandomSampler:
        return sampler.generator is None  # it draws from a given one again at the epoch's end
    fixed = (data.SequentialSampler, data.DistributedSampler)
    return type(sampler) in fixed or hasattr(sampler, "draws_at_the_start")


class Timing(NamedTuple):
    """Seconds spent on one batch."""

    load: float
    step: float


class Choice(NamedTuple):
    threaded: bool
    reason: str = ""
    """Empty until the choice is final."""


def decide(timings: Sequence[Timing]) -> Choice:
    """Choose how to load the next batch, from the timings of the batches so far."""
    watched, trial = timings[:WATCHED], timings[WATCHED:]
    if len(watched) < WATCHED:
        return Choice(False)
    load = statistics.fmean(t.load for t in watched)
    share = load / (load + statistics.median(t.step for t in watched))
    cost = f"loading takes {float(f'{load * 1e3:.2g}'):g} ms a batch"
    if share < _NEGLIGIBLE_SHARE or load < _NEGLIGIBLE_SECONDS:
        return Choice(False, f"{cost} ({share:.1%} of the time), too little for a thread to pay")
    # Inline is timed again, and last, so that warm-up cannot flatter the thread.
    each = _SETTLE + TRIAL
    if len(trial) < 2 * each:
        return Choice(len(trial) < each)
    seconds = [t.load + t.step for t in trial]
    gain = sum(seconds[each + _SETTLE :]) / sum(seconds[_SETTLE:each])
    return Choice(
        wins_short_trial(gain), f"{cost}, and a thread ran at {gain:.2f}× in a short trial"
    )
