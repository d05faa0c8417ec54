"""Runs a job with its speed-ups switched on, and puts everything back afterwards."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import cast

import torch

from perfnb.data.feed import Feed
from perfnb.data.transfer import Transfer, transfer_to
from perfnb.kernels import usage
from perfnb.memory import heap
from perfnb.memory.cache import ArrayCache, using
from perfnb.probes.schedule import diagnosed
from perfnb.recording.device import describe_device, record_event
from perfnb.recording.recorder import Recorder
from perfnb.records.best import Bests
from perfnb.records.environment import describe_machine
from perfnb.training import modes, speedups
from perfnb.training.job import Job
from perfnb.training.kernel_log import KernelLog
from perfnb.training.loop import Loop


def describe(job: Job, recorder: Recorder) -> None:
    """Fill in what is known before the first step."""
    record = recorder.record
    record.config = job.config
    record.planned_steps, record.planned_epochs = job.planned_steps, job.epochs
    record.bests = Bests(job.settings.directions)
    record.environment = {**describe_machine(), **describe_device(job.device)}
    if job.settings.threads is not None:
        record.environment["threads"] = job.settings.threads


def run(job: Job, recorder: Recorder, diagnose: bool = False) -> None:
    """`diagnose` makes findings, at the price of a few slower steps."""
    settings, notes = job.settings, recorder.record.notes
    with ExitStack() as stack:
        stack.callback(modes.set_modes, modes.modes_of(job.model))
        frozen = modes.frozen_parts(job.model, job.optimizer)
        if frozen:
            names = ", ".join(list(frozen)[:3]) + f" and {len(frozen) - 3} more" * (len(frozen) > 3)
            notes["frozen"] = f"Kept in eval mode: {names}. Call model.train() first to undo that."
        kept = {m: m.training for part in frozen.values() for m in part.modules()}
        _apply_speedups(job, stack)
        kernel_log = KernelLog(recorder)
        stack.enter_context(usage.observed_by(kernel_log))
        model = kernel_log.apply(job)
        if settings.compile:
            model = cast(torch.nn.Module, torch.compile(model))
            notes["compile"] = "The first step includes the time that torch.compile takes."
        _manage_memory(settings.cache, recorder, stack)
        if job.schedule.scheduler is not None and job.config["scheduler"] != "cosine":
            notes["scheduler"] = (
                f"{job.config['scheduler']} steps once per {job.config['scheduler_interval']}; "
                "scheduler_interval changes that."
            )

        transfer = Transfer(None)
        if job.device.type == "cuda":
            stack.enter_context(torch.cuda.device(job.device))
            transfer = Transfer(job.device) if settings.plain else transfer_to(job.device)
            recorder.follow_device(record_event)
        explain = partial(notes.__setitem__, "prefetch")
        train = Feed(job.inputs.train, settings.prefetch, transfer, explain)
        val = job.inputs.val
        val_feed = None if val is None else Feed(val, settings.prefetch, transfer)
        recorder.gauges.append(partial(_queue_gauge, train))
        stack.callback(recorder.sample_gauges)  # the last sample, while the cache is still full

        recorder.announce("")
        with diagnosed(recorder, job.model) if diagnose else nullcontext():
            Loop(job, model, train, val_feed, recorder, kept).run()


def _apply_speedups(job: Job, stack: ExitStack) -> None:
    settings = job.settings
    if settings.threads is not None:
        stack.enter_context(speedups.thread_count(settings.threads))
    if settings.channels_last:
        stack.enter_context(speedups.channels_last(job.model, job.optimizer))
    if settings.fused:
        stack.enter_context(speedups.fused(job.optimizer))
    if settings.freeze_gc:
        stack.enter_context(speedups.frozen_objects())


def _manage_memory(use_cache: bool, recorder: Recorder, stack: ExitStack) -> None:
    notes = recorder.record.notes
    if not use_cache:
        notes["cache"] = "Off."
        heap.prepare_baseline()
        if heap.changed_for_good():
            notes["cache"] += (
                " An earlier job in this process has changed the allocator for good;"
                " for a stock baseline, use a fresh one."
            )
        return
    cache = ArrayCache()
    retention = stack.enter_context(heap.retain_heap())
    stack.enter_context(using(cache))

    def gauge() -> dict[str, float]:
        notes["cache"] = "Buffers are reused, " + (
            "and the heap is retained."
            if retention.active
            else f"but the heap is not retained: {retention.reason}."
        )
        stats = cache.stats()
        return {
            "cache_hits": stats.hits,
            "cache_misses": stats.misses,
            "cache_evictions": stats.evictions,
            "cache_bytes": stats.cached_bytes + stats.used_bytes,
        }

    recorder.gauges.append(gauge)


def _queue_gauge(feed: Feed) -> dict[str, float]:
    stats = feed.stats()
    if not (feed.has_queue and stats.queued_batches):
        return {"consumer_wait": stats.consumer_wait}
    return {
        "queued_batches": stats.queued_batches,
        "queue_fill": stats.queue_fill,
        "consumer_wait": stats.consumer_wait,
        "producer_wait": stats.producer_wait,
    }
