"""Runs a job with its speed-ups switched on, and puts everything back afterwards."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import torch

from perfnb.data.feed import Feed
from perfnb.data.transfer import Transfer, transfer_to
from perfnb.kernels import usage
from perfnb.memory import heap
from perfnb.probes.kernel_log import KernelLog
from perfnb.probes.schedule import diagnosed
from perfnb.recording.device import describe_device, record_event, use_device
from perfnb.recording.recorder import Recorder
from perfnb.records.environment import describe_machine
from perfnb.speedups import registry
from perfnb.training import modes
from perfnb.training.job import Job
from perfnb.training.loop import Loop


def describe(job: Job, recorder: Recorder) -> None:
    """Record what is known before the first step."""
    threads = {} if job.options.threads is None else {"threads": job.options.threads}
    recorder.describe(
        config=job.config,
        environment={**describe_machine(), **describe_device(job.device), **threads},
        planned_steps=job.planned_steps,
        planned_epochs=job.epochs,
        directions=job.options.directions,
    )


def run(job: Job, recorder: Recorder, diagnose: bool = False) -> None:
    """Train. With `diagnose`, a few steps are slowed down to gather the evidence for findings."""
    chosen, target = job.options.speedups(), job.target()
    target.recorder, target.asked = recorder, job.asked
    with ExitStack() as stack:
        stack.callback(modes.set_modes, modes.modes_of(job.model))
        frozen = modes.frozen_parts(job.model, job.optimizer)
        _note_choices(job, list(frozen), recorder)
        kept = {m: m.training for part in frozen.values() for m in part.modules()}
        if "cache" not in chosen:
            heap.prepare_baseline()
        kernel_log = KernelLog(recorder)
        stack.enter_context(usage.observed_by(kernel_log))
        stack.enter_context(registry.applied(target, chosen))

        use_device(recorder, job.device)
        transfer = Transfer(None if job.device.type == "cpu" else job.device)
        if job.device.type == "cuda":
            stack.enter_context(torch.cuda.device(job.device))
            transfer = transfer_to(job.device) if target.pinned else transfer
            recorder.follow_device(partial(record_event, job.device))
        train = Feed(
            target.adapted_loader(job.inputs.train),
            target.prefetch,
            transfer,
            partial(recorder.note, "prefetch"),
        )
        val = (
            None
            if job.inputs.val is None
            else Feed(target.adapted_loader(job.inputs.val), target.prefetch, transfer)
        )
        recorder.gauges.append(partial(_queue_gauge, train))
        stack.callback(recorder.sample_gauges)  # the last sample, while the cache is still full

        recorder.announce("")
        if diagnose:
            write_fix = partial(registry.with_fix, target=target, in_train=True)
            stack.enter_context(diagnosed(recorder, job.model, write_fix))
        Loop(job, target, train, val, recorder, kept).run()


def _note_choices(job: Job, frozen: list[str], recorder: Recorder) -> None:
    if frozen:
        names = ", ".join(frozen[:3]) + f" and {len(frozen) - 3} more" * (len(frozen) > 3)
        recorder.note(
            "frozen", f"Kept in eval mode: {names}. Call model.train() first to undo that."
        )
    recorder.note("kernels", "Off.")
    flattered = (
        " An earlier job in this process has changed the allocator for good; for a stock "
        "baseline, use a fresh one."
    )
    recorder.note("cache", "Off." + flattered * heap.changed_for_good())
    if job.schedule.scheduler is not None and job.config["scheduler"] != "cosine":
        name, interval = job.config["scheduler"], job.config["scheduler_interval"]
        text = f"{name} steps once per {interval}; scheduler_interval changes that."
        recorder.note("scheduler", text)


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
