"""`perfnb.profile`."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from perfnb.api import screen
from perfnb.api.listeners import recording, under_torchrun
from perfnb.errors import PerfnbError, one_of, whole_number
from perfnb.loops.observation import Observation
from perfnb.memory import heap
from perfnb.probes.schedule import is_watching
from perfnb.recording.device import describe_device
from perfnb.recording.recorder import Recorder
from perfnb.records import store
from perfnb.records.environment import describe_machine
from perfnb.records.record import Record
from perfnb.records.run import Run


@contextmanager
def profile(
    name: str | None = None,
    *,
    ops: bool = False,
    min_time: float = 0,
    log_every: int = 10,
    tensorboard: str | os.PathLike[str] | None = None,
    display: bool = True,
) -> Iterator[Run]:
    """Watch the block, unchanged, under a live view; store the run, and say what slows it down.

    The run that this yields fills as the block goes on, and has its findings once that has ended.

    Args:
        name: What to call the run.
        ops: Also time each operator in three steps, through torch.profiler.
        min_time: Leave out the operators whose mean call is shorter than this many seconds.
        log_every: Steps between metric points.
        tensorboard: A folder to write TensorBoard logs to as the run goes.
        display: Show the dashboard in a notebook, or progress in a terminal, and then the report.

    An interrupt or an exception is raised again once the run so far is stored.
    """
    store.check_name(name)
    one_of("ops", ops, (False, True))
    log_every = whole_number("log_every", log_every)
    if not isinstance(min_time, numbers.Real) or not 0 <= float(min_time) < math.inf:
        raise PerfnbError(f"min_time is {min_time!r}; give seconds, such as 1e-4.")
    if min_time and not ops:
        raise PerfnbError("min_time filters operators; turn ops on too.")
    if is_watching():
        raise PerfnbError("A run is being profiled already; remove the inner or the outer profile.")

    heap.prepare_baseline()
    config = {"profile": True, "ops": ops, "log_every": log_every}
    recorder = Recorder(Record(name or "profile", kind="profile", config=config))
    recorder.describe(environment=describe_machine() | describe_device(torch.device("cpu")))
    launch = under_torchrun("profile")
    with recording(recorder, launch, display, tensorboard, is_guest=True) as shown:
        recorder.announce("")
        observation = Observation(recorder, log_every, float(min_time) if ops else None)
        with launch.timing_waits(recorder) if launch else nullcontext(), observation.attached():
            yield screen.as_result(Run(shown), shown=display)
