"""`perfnb.autotune`, which is also `tune` on a cell or a script."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from perfnb.analysis.compare.tune_result import Outcome, Tuning
from perfnb.api import screen
from perfnb.api.listeners import under_torchrun
from perfnb.api.user_block import Block, Caller
from perfnb.fusion.choosing import waiting_for_kernels
from perfnb.loops.interception import Interceptor, refuse_nesting
from perfnb.loops.observation import Observation
from perfnb.options import DEFAULTS, EFFECTS, OFF, AutotuneOptions, takes
from perfnb.recording.recorder import Recorder
from perfnb.speedups.base import Effect
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target
from perfnb.tuning.changes import Changes
from perfnb.tuning.in_loop import InLoop
from perfnb.tuning.live_tuner import Follower, Leader, Plans
from perfnb.tuning.search import Budget, Search

_RISKS = {
    "loading": "it may change random draws",
    "precision": "it changes the numbers",
    "compile": "it costs start-up time",
}


@takes(AutotuneOptions)
def autotune(options: AutotuneOptions) -> AbstractContextManager[Tuning]:
    """Run your own training loop once, try speed-ups as it goes, and prove what they gain.

    Speed-ups are switched on and off between blocks of steps, in random order. Those that win are
    confirmed against stock PyTorch on fresh blocks, and stay on for the rest of the block. Unless
    `allow` says more, only those that give the same result, up to rounding, are tried.

    The `Tuning` that this yields is complete once the block has ended.
    """
    return tuned(options, Caller())


@contextmanager
def tuned(options: AutotuneOptions, caller: Caller) -> Iterator[Tuning]:
    refuse_nesting("Another such block")
    outcome = Outcome({name: OFF[name] for name in DEFAULTS})
    config = outcome.as_config(options.budget)
    block = Block("tune", options.name, options.steps, options.seconds, **config)
    recorder, interceptor = block.recorder, Interceptor(Target(own_loop=True))
    interceptor.may_switch_loaders = "loading" in options.allow
    launch = under_torchrun("tune")
    plans, is_leader = Plans(launch and launch.store), launch is None or launch.rank == 0
    result, display = Tuning(recorder.record), options.display and is_leader
    ends = time.perf_counter() + (block.seconds or math.inf)

    def lead(observation: Observation) -> Leader:
        bench = InLoop(
            recorder.record,
            observation,
            interceptor,
            block.steps,
            lambda: ends - time.perf_counter(),
        )
        budget = Budget(0, options.budget, lambda _, what: recorder.set_activity(what), bench.clock)
        barred = {
            Effect(name): f"{_RISKS[name]}; allow {name} to try it"
            for name in EFFECTS
            if name not in options.allow
        }
        search = Search(bench, Changes((), barred), outcome, budget)

        def conclude() -> None:
            _advise(outcome, search, recorder, options, caller)
            search.conclude(recorder)
            if launch is not None:  # the other ranks' `Tuning` gives the same answer
                plans.post_result(recorder.record)

        recorder.conclusions.append(conclude)
        return Leader(search, bench, interceptor, recorder, plans)

    try:
        with (
            waiting_for_kernels(),
            block.running(None, display, None, interceptor, is_stored=is_leader) as (_, seen),
        ):
            seen.probes.module_steps = ()  # timing each module would slow some blocks down
            tuner = lead(seen) if is_leader else Follower(interceptor, recorder, plans)
            seen.progress.between_steps.append(tuner.between_steps)
            try:
                yield screen.as_result(result, shown=display)
            finally:
                if is_leader:
                    tuner.finish()
        if not is_leader:
            tuner.finish()
            result._record = plans.take_result() or recorder.record
    finally:
        if display and recorder.record.status in ("finished", "interrupted"):
            screen.show(result)


def _advise(
    outcome: Outcome,
    search: Search,
    recorder: Recorder,
    options: AutotuneOptions,
    caller: Caller,
) -> None:
    """Say how to get the gain next time, and what else could be gained."""
    chosen = {**OFF, **search.chosen}
    # A default that had nothing to act on need not be switched off.
    idle = {name for name, s in SPEEDUPS.items() if _was_skipped(outcome, s.title)}
    idle |= {"prefetch", "pin_memory"}  # whose "auto" does nothing in the user's own loop
    usual = {**OFF, **DEFAULTS}
    flags = {
        name: value
        for name, value in chosen.items()
        if value != usual[name] and not (value is OFF[name] and name in idle)
    }
    outcome.line = caller.line("train", "faster", flags)
    # These would describe a mix of the set-ups that were tried.
    tried = {
        name for attempt in outcome.attempts.values() if attempt.runs for name in attempt.options
    }
    mixed = {SPEEDUPS[name].finding for name in tried}
    outcome.findings = [f.message for f in recorder.record.findings if f.kind not in mixed]
    for name in (name for name, value in chosen.items() if value is OFF[name]):
        recorder.note(name, "")
    if found := search.best_barred():
        speedup, gain = found
        again = {
            name: getattr(options, name)
            for name in ("budget", "steps", "seconds")
            if getattr(options, name) != getattr(AutotuneOptions, name)
        }
        again["allow"] = (*options.allow, speedup.effect.value)
        line = caller.line("tune", "autotune", again)
        title = speedup.title[0].upper() + speedup.title[1:]
        outcome.suggestion = (
            f"{title} would probably matter most, at up to {gain:.1f}× more. "
            f"It was not tried, since {_RISKS[speedup.effect]}. To try it: `{line}`"
        )


def _was_skipped(outcome: Outcome, title: str) -> bool:
    return title in outcome.attempts and outcome.attempts[title].verdict == "skipped"
