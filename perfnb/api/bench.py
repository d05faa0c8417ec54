"""`perfnb.bench`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from perfnb.analysis.compare.comparison import Comparison
from perfnb.api import screen
from perfnb.api.bench_scripts import ScriptLine, bench_scripts
from perfnb.api.progress import progress
from perfnb.api.scripts import script_words
from perfnb.errors import PerfnbError, nearest, one_of, whole_number
from perfnb.fusion.choosing import waiting_for_kernels
from perfnb.memory import heap
from perfnb.memory.streams import checked_device
from perfnb.recording.device import describe_device
from perfnb.recording.recorder import Recorder
from perfnb.records import store
from perfnb.records.environment import describe_machine
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.trials import timing
from perfnb.views.bench.results import BenchmarkView

SUITES = ("kernels", "memory", "ingest", "overhead")
REPEATS = 10

Callables = Mapping[str, Callable[[], Any]]

_LAZY = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


def bench(
    suite: ScriptLine | Sequence[ScriptLine] | Callables,
    path: ScriptLine | None = None,
    *more: ScriptLine,
    steps: int | None = None,
    seconds: float | None = None,
    repeats: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "float32",
    compile: bool = False,
    epoch_size: int | Sequence[int] | None = None,
    consumer: str = "nothing",
    max_bytes: int | None = None,
    ray: str | None = None,
    name: str | None = None,
    display: bool = True,
) -> Comparison:
    """Time candidates in turns on this machine, and store the result like a run.

    Args:
        suite: Your own callables by name, which take no arguments; the first is the baseline. Or
            `"kernels"`, `"memory"`, `"ingest"` or `"overhead"`, to time perfnb beside stock torch.
            Or the baseline script, such as `"a.py --lr 1"`, or a list of scripts.
        path: The second script. For ingest: your images, in place of generated JPEGs.
        more: Further scripts. Each run of a script has a fresh process, and is stored.
        steps: End each run of a script after this many optimizer steps.
        seconds: End each run of a script after this long.
        repeats: Timed rounds per case (default 10), after a warm-up that is reported separately.
            Ingest defaults to as many as fit in half a minute per case, at most 5.
            Scripts default to 5.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Timing waits for it.
        precision: The dtype of the kernels' input: `"float32"` or `"bfloat16"`.
        compile: Also time torch's ops under `torch.compile`, which takes minutes to set up.
        epoch_size: For ingest: the images in an epoch, or a list of sizes (default 512 and 8,192).
        consumer: For ingest: `"nothing"`, or `"resnet50"` to train it on each batch.
        max_bytes: For ingest: the memory budget of `perfnb.images`.
        ray: For ingest: the address of a running cluster, to time Ray Data too.
        name: What to call the stored run.
        display: Show progress and the results.

    An exception in the first callable is raised again. Any other that raises is marked `failed`.
    """
    store.check_name(name)
    repeats = None if repeats is None else whole_number("repeats", repeats)
    given: list[Any] = [*suite] if isinstance(suite, list | tuple) else [suite]
    if given and script_words(given[0]):
        own = device != "auto", precision != "float32", compile, consumer != "nothing"
        if any(own) or any(value is not None for value in (epoch_size, max_bytes, ray)):
            raise PerfnbError(
                "Scripts take only steps, seconds, repeats, name and display; give a script its "
                'own arguments in quotes, as in "a.py --lr 1".'
            )
        lines = [line for line in (*given, path, *more) if line is not None]
        return bench_scripts(lines, steps, seconds, repeats, name, display)
    if isinstance(suite, Mapping):
        _check_callables(suite)
    elif not isinstance(suite, str) or suite not in SUITES:
        raise PerfnbError(
            f"There is no suite {suite!r:.40}; use {', '.join(SUITES)}, a dict of callables, or "
            f"two .py files.{nearest(str(suite), SUITES)}"
        )
    if more or steps is not None or seconds is not None:
        raise PerfnbError("steps, seconds and a third argument apply to scripts; leave them out.")
    of_ingest = path, epoch_size, max_bytes, ray, None if consumer == "nothing" else consumer
    if suite != "ingest" and any(value is not None for value in of_ingest):
        raise PerfnbError(
            "A path, epoch_size, consumer, max_bytes and ray apply to the ingest suite; leave them "
            "out."
        )
    one_of("precision", precision, ("float32", "bfloat16"))
    if suite != "kernels" and (compile or precision != "float32"):
        raise PerfnbError("compile and precision apply to the kernels suite; leave them out.")
    device = checked_device(device)
    config = {"repeats": repeats or REPEATS, "device": str(device), "candidates": []}
    if isinstance(suite, Mapping):
        default = f"bench {' vs '.join(suite)}"[: store.MAX_NAME_LENGTH]
        recorder = _recorder(name or default, {"suite": "callables", **config}, device)
        _time_callables(suite, recorder, device, display)
        return screen.as_result(Comparison(recorder.record), shown=display)
    timing.refuse_emulation()
    if suite == "ingest":
        from perfnb.suites.ingest.plan import plan
        from perfnb.suites.ingest.suite import MOST_ROUNDS, Suite

        planned = plan(path, epoch_size, consumer, max_bytes, ray, device)
        config.update(suite=suite, repeats=repeats or MOST_ROUNDS, **planned.describe())
    else:
        cases = _cases(suite, device, precision, compile)
        config.update(suite=suite, precision=precision)
    recorder = _recorder(name or f"bench {suite}", config, device)
    if display:
        recorder.listen(BenchmarkView(screen.notebook() is not None))
    with screen.quiet_interrupt(recorder.record), recorder.running():
        if suite == "ingest":
            Suite(planned, repeats, device, recorder).run()
        else:
            # Both sides of a kernel get a retained heap, or page faults would decide.
            with heap.retain_heap() if suite == "kernels" else nullcontext(), torch.enable_grad():
                for case, candidates in cases:
                    timing.time_case(case, candidates, repeats or REPEATS, device, recorder)
    return screen.as_result(Comparison(recorder.record), shown=display)


def _check_callables(callables: Mapping[Any, Any]) -> None:
    if not callables:
        raise PerfnbError("There is nothing to time; give a dict such as {'old': f, 'new': g}.")
    for name, call in callables.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise PerfnbError(f"A callable is named {name!r:.40}; give each one line of text.")
        if not callable(call):
            raise PerfnbError(
                f"{name!r} is a {type(call).__name__}, not a callable; write lambda: ... around it."
            )
        if any(is_lazy(call) for is_lazy in _LAZY):
            raise PerfnbError(
                f"Calling {name!r} does not run its body; wrap it, as in lambda: list(f())."
            )


def _recorder(name: str, config: dict[str, Any], device: torch.device) -> Recorder:
    recorder = Recorder(Record(name, kind="bench", config=config))
    recorder.describe(environment=describe_machine() | describe_device(device))
    recorder.listen(StoreWriter(store.home()))
    return recorder


def _cases(
    suite: str, device: torch.device, precision: str, compile: bool
) -> Iterator[tuple[str, list[timing.Candidate]]]:
    from perfnb.suites import kernels, memory, overhead

    if suite == "kernels":
        return kernels.cases(device, getattr(torch, precision), compile)
    return (memory if suite == "memory" else overhead).cases(device)


def _time_callables(
    callables: Callables, recorder: Recorder, device: torch.device, display: bool
) -> None:
    record, retentions = recorder.record, heap.retentions()
    with (
        waiting_for_kernels(),
        screen.quiet_interrupt(record),
        progress(record.name, display) as bar,
        recorder.running(),
    ):
        timing.time_callables(callables, record.config["repeats"], device, recorder, bar)
    if display:
        screen.show(Comparison(record))
    if heap.retentions() > retentions and heap.changed_for_good() and len(callables) > 1:
        warnings.warn(
            "A callable changed this process's allocator for good, which affects the others too; "
            "compare retention with a sweep over cache, or with tune.",
            stacklevel=3,
        )
