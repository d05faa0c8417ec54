"""`perfnb.tune`."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from perfnb.analysis.compare.tune_result import BASELINE, Outcome, Tuning
from perfnb.api import screen
from perfnb.api.progress import progress
from perfnb.api.train import Data
from perfnb.data.images.loader import Images
from perfnb.errors import PerfnbError, one_of
from perfnb.memory import heap
from perfnb.recording.device import describe_device
from perfnb.recording.recorder import Recorder
from perfnb.records import store
from perfnb.records.environment import describe_machine
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.training.settings import Settings
from perfnb.trials import timing
from perfnb.trials.copies import refuse_one_shot, starting_state
from perfnb.tuning.changes import Changes
from perfnb.tuning.search import Budget, Search
from perfnb.tuning.workbench import Workbench

_STOCK = {"prefetch": False, "cache": False, "kernels": False}
_OFF: dict[str, Any] = {"workers": None, "threads": None, "channels_last": False, "fused": False}
_OFF |= {"freeze_gc": False, "precision": "float32", "compile": False, "plain": False}
_TUNED = (*_STOCK, "workers", "threads", "channels_last", "fused", "freeze_gc")


def tune(
    model: torch.nn.Module | str = "convnet",
    data: Data = "digits",
    *,
    budget: float = 60,
    val: Data | bool | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    step: Callable[[Any, Any], torch.Tensor] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    augment: bool = False,
    lr: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    device: str | torch.device = "auto",
    seed: int | None = None,
    prefetch: str | bool | int = "auto",
    cache: bool | None = None,
    kernels: str | bool = "auto",
    plain: bool = False,
    workers: int | None = None,
    threads: int | None = None,
    channels_last: bool | None = None,
    fused: bool | None = None,
    freeze_gc: bool | None = None,
    compile: bool = False,
    log_every: int = 10,
    scheduler_interval: str = "auto",
    directions: Mapping[str, str] | None = None,
    name: str | None = None,
    display: bool = True,
) -> Tuning:
    """Find what makes this job faster than stock PyTorch, by trials on copies of the model.

    It takes `train`'s keywords. One of `prefetch`, `cache`, `kernels`, `workers`, `threads`,
    `channels_last`, `fused` and `freeze_gc` that you set is held at that value; the rest are tried.

    Args:
        budget: The seconds that it may take.
        precision: `"bfloat16"` has that tried too. It changes the numbers.
        compile: Have `torch.compile` tried too. It costs start-up time.
        name: What to call the stored result.
        display: Show progress and the result.

    The model, the optimizer, random streams and process settings are left as they were found.
    """
    given = {k: v for k, v in locals().items() if k not in ("budget", "name", "display")}
    began = time.perf_counter()
    store.check_name(name)
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if not (is_number and 0 < budget < math.inf):
        raise PerfnbError(f"budget is {budget!r:.40}; give the seconds to spend, such as 60.")
    one_of("precision", precision, ("float32", "bfloat16"))
    one_of("compile", compile, (True, False))
    one_of("plain", plain, (True, False))
    refuse_one_shot(given, "data")
    timing.refuse_emulation()
    held = [key for key in _TUNED if given[key] is not None and given[key] != "auto"]
    asked = [key for key in ("precision", "compile") if given[key] != _OFF[key]]
    keywords = {**given, **_OFF, **_STOCK, **{key: given[key] for key in held}}
    if scheduler_interval == "auto":  # trials run without the scheduler, so either will do
        keywords["scheduler_interval"] = "epoch"
    settings = Settings.among(keywords)
    outcome = Outcome({key: getattr(settings, key) for key in (*_STOCK, *held)})

    state, record = starting_state(keywords), Record("")
    recorder = Recorder(record)
    try:
        with progress(name or "tune", display) as report:
            report(0, "getting ready")
            bench = Workbench(keywords, state, budget)
            record.name = name or f"tune {bench.job.config['model']}"
            outcome.has_state = bool(bench.job.optimizer.state)
            outcome.persistent_workers = getattr(data, "persistent_workers", None) is True
            allowed = Budget(began, budget, report)
            search = Search(bench, Changes(bench, held, asked), outcome, allowed)
            _describe(record, bench, outcome, budget)
            recorder.listen(StoreWriter(store.home()))
            with screen.quiet_interrupt(record), recorder.running():
                recorder.announce("tuning")
                recorder.timeline.switch("other")
                try:
                    search.run()
                finally:
                    _conclude(record, search, outcome)
                    record.notes.update(_notes(bench, outcome))
    finally:
        state.restore()
    result = Tuning(record)
    if display:
        screen.show_tuning(result)
    return screen.as_result(result, shown=display)


def _describe(record: Record, bench: Workbench, outcome: Outcome, budget: float) -> None:
    job = bench.job
    record.config = {
        "suite": "tune",
        **{key: job.config[key] for key in ("model", "data", "batch_size", "device")},
        "budget": float(budget),
        "repeats": 0,
        "candidates": [],
        "tuning": outcome.encode(),
    }
    record.environment = {**describe_machine(), **describe_device(job.device)}


def _conclude(record: Record, search: Search, outcome: Outcome) -> None:
    """The confirmation is stored as a benchmark whose call is one step."""
    record.config["tuning"] = outcome.encode()
    for side, first in search.warm_up.items():
        role = "baseline" if side == BASELINE else "candidate"
        record.config["candidates"].append({"case": "call", "name": side, "role": role, "bytes": 0})
        rounds = search.confirmation.times[side]
        record.config["repeats"] = len(rounds)
        for turn, seconds in enumerate([first, *rounds]):
            record.add_metric(f"call | {side}", seconds * outcome.samples, turn, 1, False)


def _notes(bench: Workbench, outcome: Outcome) -> dict[str, str]:
    notes = _heap_notes(bench, outcome)
    if isinstance(bench.job.inputs.train, Images):
        notes["images"] = (
            "The baseline loads with perfnb.images too, so the speed-up leaves out its gain over "
            "a DataLoader; a sweep over plain shows that."
        )
    return notes


def _heap_notes(bench: Workbench, outcome: Outcome) -> dict[str, str]:
    if bench.job.device.type != "cpu" or outcome.baseline["cache"] or not heap.changed_for_good():
        return {}
    why = bench.isolation.obstacle
    cause = f"Trials shared this process, since {why}, and its" if why else "This process's"
    return {
        "heap": f"{cause} allocator has been changed for good. That can speed the baseline up, so "
        "in a fresh process the gain may be larger."
    }
