"""`perfnb.bench`."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from perfnb.analysis.comparison import Comparison
from perfnb.api import screen
from perfnb.benchmarks import kernel_suite, memory_suite, timing
from perfnb.errors import PerfnbError, nearest, one_of, whole_number
from perfnb.memory.heap import retain_heap
from perfnb.memory.streams import checked_device
from perfnb.profiling.device import describe_device
from perfnb.profiling.recorder import Recorder
from perfnb.records import store
from perfnb.records.environment import describe_machine
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.views.benchmark import BenchmarkView

SUITES = ("kernels", "memory")


def bench(
    suite: str,
    *,
    repeats: int = 10,
    device: str | torch.device = "auto",
    precision: str = "float32",
    compile: bool = False,
    name: str | None = None,
    display: bool = True,
) -> Comparison:
    """Time perfnb beside stock torch on this machine, and store the result like a run.

    Args:
        suite: `"kernels"` or `"memory"`.
        repeats: Timed rounds per case, after a warm-up that is reported apart.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        precision: The dtype of the kernels' input: `"float32"` or `"bfloat16"`.
        compile: Also time torch's ops under `torch.compile`, which takes minutes to set up.
        name: What to call the stored run.
        display: Show the results.
    """
    if not isinstance(suite, str) or suite not in SUITES:
        hint = nearest(str(suite), SUITES)
        raise PerfnbError(f"There is no suite {suite!r:.40}; use {' or '.join(SUITES)}.{hint}")
    store.check_name(name)
    repeats = whole_number("repeats", repeats)
    one_of("precision", precision, ("float32", "bfloat16"))
    if suite == "memory" and (compile or precision != "float32"):
        raise PerfnbError("compile and precision apply to the kernels suite; leave them out.")
    timing.refuse_emulation()
    device = checked_device(device)
    if suite == "kernels":
        cases = kernel_suite.cases(device, getattr(torch, precision), compile)
    else:
        cases = memory_suite.cases(device)

    config = {"suite": suite, "repeats": repeats, "precision": precision, "device": str(device)}
    record = Record(name or f"bench {suite}", config={**config, "candidates": []})
    record.environment = {**describe_machine(), **describe_device(device)}
    recorder = Recorder(record)
    recorder.listen(StoreWriter(store.home()))
    if display:
        recorder.listen(BenchmarkView(screen.notebook() is not None))
    with screen.quiet_interrupt(record), recorder.running(), ExitStack() as stack:
        if suite == "kernels":  # for both sides, or page faults would decide
            stack.enter_context(retain_heap())
        stack.enter_context(torch.enable_grad())
        for case, candidates in cases:
            timing.time_case(case, candidates, repeats, device, recorder)
    return screen.as_result(Comparison(record), shown=display)
