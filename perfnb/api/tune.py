"""`perfnb.tune`."""

from __future__ import annotations

import time
from dataclasses import replace

from perfnb.analysis.compare.tune_result import Outcome, Tuning
from perfnb.api import calls, screen
from perfnb.api.progress import progress
from perfnb.data.images.loader import Images
from perfnb.fusion.choosing import waiting_for_kernels
from perfnb.loops.interception import refuse_nesting
from perfnb.memory import heap
from perfnb.options import DEFAULTS, OFF, Options, TuneOptions, takes
from perfnb.recording.device import describe_device
from perfnb.recording.recorder import Recorder
from perfnb.records import store
from perfnb.records.environment import describe_machine
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.speedups.base import Effect
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target, variable_of
from perfnb.trials import timing
from perfnb.trials.copies import refuse_one_shot, starting_state
from perfnb.tuning.changes import Changes
from perfnb.tuning.on_copies import OnCopies
from perfnb.tuning.search import Budget, Search
from perfnb.tuning.workbench import Workbench

_ON_REQUEST = {
    Effect.PRECISION: "it changes the numbers; {keyword} tries it",
    Effect.COMPILE: "it costs start-up time; {keyword} tries it",
}


@takes(TuneOptions)
def tune(options: TuneOptions) -> Tuning:
    """Find what makes this job faster than stock PyTorch, by trials on copies of the model.

    It takes `train`'s keywords. A speed-up that you set is held at that value, and the rest are
    tried. But `precision`, `tf32` and `compile` are tried only if you set them.
    The model, the optimizer, random streams and process settings are left as they were found.
    """
    began, name, display = time.perf_counter(), options.name, options.display
    store.check_name(name)
    refuse_nesting("tune")
    refuse_one_shot(options, "data")
    timing.refuse_emulation()
    given = options.given()
    held = {key: value for key, value in given.items() if SPEEDUPS[key].effect not in _ON_REQUEST}
    requested = {key: value for key, value in given.items() if value and key not in held}
    changes = Changes(held, _ON_REQUEST, requested)
    outcome = Outcome({**{key: OFF[key] for key in DEFAULTS}, **held})
    job = replace(options.job().only(held), plain=False)
    if job.scheduler_interval == "auto":  # trials run without the scheduler, so either will do
        job.scheduler_interval = "epoch"

    state, record = starting_state(job), Record("", kind="tune")
    recorder = Recorder(record)
    try:
        with waiting_for_kernels(), progress(name or "tune", display) as report:
            report(0, "getting ready")
            bench = Workbench(job, state, options.budget)
            budget = Budget(began, options.budget, report)
            search = Search(
                OnCopies(bench, _variables(bench.job.target(), job)), changes, outcome, budget
            )
            _describe(recorder, bench, outcome, options)
            recorder.listen(StoreWriter(store.home()))
            with screen.quiet_interrupt(record), recorder.running():
                recorder.announce("tuning")
                recorder.timeline.switch("other")
                try:
                    list(search.run())
                finally:
                    search.conclude(recorder)
                    for topic, text in _notes(bench, outcome).items():
                        recorder.note(topic, text)
    finally:
        state.restore()
    result = Tuning(record)
    if display:
        screen.show(result)
    return screen.as_result(result, shown=display)


def _variables(target: Target, options: Options) -> dict[str, list[str]]:
    """The user's names for those of `target`'s objects that are theirs, or copies of theirs."""
    own = {"model": options.model, "optimizer": options.optimizer, "loader": options.data}
    return {
        role: [variable_of(value) or ""]
        for role, value in own.items()
        if type(value) is type(getattr(target, f"{role}s")[0])
    }


def _describe(recorder: Recorder, bench: Workbench, outcome: Outcome, options: TuneOptions) -> None:
    job = bench.job
    config = {key: job.config[key] for key in ("model", "data", "batch_size", "device")}
    recorder.describe(
        name=options.name or f"tune {job.config['model']}",
        config={**config, **calls.as_config(options), **outcome.as_config(options.budget)},
        environment={**describe_machine(), **describe_device(job.device)},
    )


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
