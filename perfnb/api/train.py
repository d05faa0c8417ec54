"""`perfnb.train`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from perfnb.api import calls, screen
from perfnb.api.listeners import listeners, recording, under_torchrun
from perfnb.errors import PerfnbError
from perfnb.loops.interception import refuse_nesting
from perfnb.memory import heap
from perfnb.options import TrainOptions, takes
from perfnb.recording.recorder import Recorder
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.run import Run
from perfnb.training import session
from perfnb.training.job import make_job


@takes(TrainOptions)
def train(options: TrainOptions) -> Run | Any:
    """Train `model` in place on `data`, under a live view, and store and return the run.

    A sweep returns a `Comparison` against its first values. Under torchrun all ranks train
    together, and rank 0 gets the whole run. An interrupt or an exception is raised again once the
    run so far is stored.
    """
    name, display, tensorboard = options.name, options.display, options.tensorboard
    store.check_name(name)
    refuse_nesting("train")
    if options.sweep is not None:
        from perfnb.api.sweep import run_sweep

        if options.ray is not None or tensorboard is not None:
            raise PerfnbError("A sweep takes neither ray nor tensorboard; leave one side out.")
        return run_sweep(options)
    if options.repeats is not None:
        raise PerfnbError("repeats applies to a sweep; give sweep too, or leave it out.")
    record = Record(name or "", kind="train")
    if options.ray is not None:
        from perfnb.distributed.ray.planning import on_ray

        with on_ray(options.ray, options.job(), record) as driver, screen.quiet_interrupt(record):
            driver.run(listeners(display, tensorboard))
        return screen.as_result(Run(record, driver.job.model), shown=display)
    recorder, launch = Recorder(record), under_torchrun("train")
    own = options.job()
    with launch.job(own, recorder) if launch else nullcontext(make_job(own)) as job:
        recorder.describe(name=name or job.config["model"])
        job.config.update(calls.as_config(own))
        session.describe(job, recorder)
        with recording(recorder, launch, display, tensorboard) as record:
            session.run(job, recorder, diagnose=True)
    run = Run(record, job.model)
    del job  # with its optimizer's state, whose place in the heap would flatter a later loop
    heap.prepare_baseline()
    return screen.as_result(run, shown=display)
