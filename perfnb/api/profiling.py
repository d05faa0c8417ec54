"""`perfnb.profile`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from perfnb.api import screen
from perfnb.diagnosis.watching import is_watching
from perfnb.errors import PerfnbError, one_of, whole_number
from perfnb.observing.session import Observation
from perfnb.profiling.device import describe_device
from perfnb.profiling.recorder import Listener, Recorder
from perfnb.records import store
from perfnb.records.environment import describe_machine
from perfnb.records.record import Record
from perfnb.records.run import Run
from perfnb.records.writer import StoreWriter


@contextmanager
def profile(
    name: str | None = None,
    *,
    ops: bool = False,
    min_time: float = 0,
    log_every: int = 10,
    display: bool = True,
) -> Iterator[Run]:
    """Watch the block, unchanged, under a live view; store the run, and say what slows it down.

    The run that this yields fills as the block goes on, and has its findings once that has ended.

    Args:
        name: What to call the run.
        ops: Also time each operator in three steps, through torch.profiler.
        min_time: Leave out the operators whose mean call is shorter than this many seconds.
        log_every: Steps between metric points.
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

    record = Record(name or "profile", config={"profile": True, "ops": ops, "log_every": log_every})
    recorder = Recorder(record)
    record.environment = {**describe_machine(), **describe_device(torch.device("cpu"))}
    recorder.listen(StoreWriter(store.home()))
    if display:
        recorder.listen(_view())
    with screen.quiet_interrupt(record), recorder.running():
        recorder.announce("")
        with Observation(recorder, log_every, float(min_time) if ops else None).attached():
            yield screen.as_result(Run(record), shown=display)


def _view() -> Listener:
    if screen.notebook() is not None:
        from perfnb.views.dashboard import Dashboard

        return Dashboard(is_guest=True)
    from perfnb.views.terminal import TerminalView

    return TerminalView(is_guest=True)
