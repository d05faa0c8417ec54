"""`input`: the loop waits for its data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from perfnb.analysis.blame import calls, seconds_in
from perfnb.analysis.findings import stages, workers
from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.analysis.findings.workers import Remedy, has_workers
from perfnb.records.diagnosis import USER, Finding, Stack

MIN_SHARE = 0.1
MIN_BLOCKED, MIN_COMPUTING, MIN_IN_TORCH = 0.0005, 0.0015, 0.005
"""Seconds a batch. Below these, a thread or workers cost more than they save."""

MIN_STARTING = 0.25
"""The share of the wait from which starting workers is the first thing to mend."""

_CAUSES = {
    "blocked": "It blocks, so threads help",
    "python": "It computes in Python, so workers help",
    "native": "It computes outside Python, so a thread may help and workers will",
}
_PERSISTENT = """
loader = DataLoader(..., persistent_workers=True)  # made once, before the first epoch
# They keep their copy of the dataset, so they do not see what the loop changes in it later.
# For light loading, num_workers=0 is faster still."""
_ON_A_THREAD = """
# Your loading code then runs on another thread, and earlier. That changes the result if it
# reuses a buffer, reads the model or what a step writes, or shares a random generator with the
# step, as with dropout. An object that is tied to its thread, such as SQLite's, will raise."""
_OR_WORKERS = "\n# One thread cannot hide it all; workers can do more:\n"
_INTO_A_DATASET = (
    "# If this work needs nothing from the model or from earlier steps, move it into a Dataset's\n"
    "# __getitem__, and then:\n"
)
_WRAP_FUNCTION = """
batches = iter(perfnb.prefetch({call}() for _ in itertools.count()))  # with its arguments
batch = next(batches)  # in the loop, in place of the call
"""


def waiting(evidence: Evidence) -> Iterator[Finding]:
    collecting = [s for s in evidence.record.stacks if s.phase == "data" and s.collecting]
    seconds = evidence.seconds["data"] - evidence.timed(collecting)
    stacks = evidence.stacks("data")
    if any(map(evidence.is_wait, stacks)):  # with no loader, `x = x.to(device)` is booked here
        stacks = [stack for stack in stacks if not evidence.is_wait(stack)]
        seconds = min(seconds, evidence.timed(stacks))
    groups = evidence.sites.group(stacks)
    if seconds < MIN_SHARE * evidence.loop or not groups:
        return
    of_images = list(filter(stages.is_of_images, stacks))
    if seconds_in(of_images) > seconds_in(stacks) / 2:
        yield stages.waiting(evidence, of_images, seconds)
        return
    starting = list(filter(workers.is_starting, stacks))
    if seconds_in(starting) > MIN_STARTING * seconds_in(stacks):
        what = "Starting and stopping the DataLoader's workers holds up each epoch"
        lost = min(seconds, max(evidence.timed(starting), stages.at_epoch_starts(evidence)))
        yield evidence.finding("input", "DataLoader", lost, what, _PERSISTENT)
        return
    site, where, mine = groups[0]
    place, from_workers = _place(where, mine), any(map(has_workers, mine))
    mine = list(filter(has_workers, stacks)) if from_workers else mine
    states = sum((Counter(stack.states) for stack in mine), Counter[str]())
    cause = max(states, key=states.__getitem__, default="")
    is_hand_over = cause == "idle"
    cause = max(states.keys() & _CAUSES.keys(), key=states.__getitem__, default="")
    if from_workers and 3 * states["blocked"] > states["python"]:
        cause = "blocked"  # workers that compute would hardly ever all be found asleep
    in_torch = not site.own and all(
        s.frames[-1].origin.startswith(("torch.", "perfnb.")) for s in mine
    )
    floor = MIN_IN_TORCH if in_torch else MIN_BLOCKED if cause == "blocked" else MIN_COMPUTING
    floor = MIN_BLOCKED if is_hand_over else floor
    each, record = seconds / evidence.steps, evidence.record
    batches = record.samples / (record.config.get("batch_size") or math.inf)
    if seconds / max(evidence.steps, batches - 1) < floor:
        return
    unit = "step" if evidence.has_steps else "batch"
    what = f"Each {unit} waits {duration(each)} for data, {place}"
    if from_workers:
        remedy = workers.adjusted(evidence, mine, cause, seconds)
    else:
        remedy = _remedy(evidence, site.function, mine, cause, seconds)
    found = evidence.finding("input", where, seconds, what, remedy.fix, remedy.saves)
    why = remedy.why.replace(
        "{gain}", f"{found.gain:.3g}" if found.gain < 1.1 else f"{found.gain:.1f}"
    )
    message = f"{found.message} {why}." if why else found.message
    yield replace(found, cause="" if is_hand_over else cause, message=message)


def validation_waiting(evidence: Evidence) -> Iterator[Finding]:
    stacks = [s for s in evidence.stacks("validation") if calls(s, "DataLoaderIter.__next__")]
    stacks = [s for s in stacks if not s.frames[-1].origin.startswith("torch.") or has_workers(s)]
    of_images = list(filter(stages.is_of_images, evidence.stacks("validation")))
    stacks = of_images or stacks
    spent = evidence.record.seconds["validation"]
    seconds = min(spent, seconds_in(stacks))
    if seconds >= MIN_SHARE * (evidence.loop + spent) and not evidence.on_device:
        _, where, mine = evidence.sites.group(stacks)[0]
        what = f"Validation waits {duration(seconds)} for data, {_place(where, mine)}"
        fix = "val_batches = list(val_loader)  # once, if they fit in memory and never vary"
        if of_images:
            where, what = "perfnb.images", f"Validation waits {duration(seconds)} for images"
            fix = "# If they fit in memory, validate on list() of a loader with the same settings."
        yield evidence.finding("input", where, seconds, what, fix)


def _place(where: str, stacks: list[Stack]) -> str:
    is_in_workers = any(map(has_workers, stacks)) and not any("idle" in s.states for s in stacks)
    return f"from workers that run {where}" if is_in_workers else f"mostly in {where}"


def _remedy(
    evidence: Evidence, function: str, stacks: list[Stack], cause: str, seconds: float
) -> Remedy:
    """The remedy for loading that has no workers yet."""
    top = max(stacks, key=lambda stack: stack.seconds)
    has_loader, is_threaded = calls(top, "DataLoaderIter.__next__"), calls(top, "Stage._dequeue")
    more = workers.first(evidence, top, cause, seconds)
    # One thread hides loading behind the rest of the step, and no more.
    overlap = min(seconds, evidence.loop - seconds)
    thread = Remedy("`--prefetch 2`", _on_a_thread(evidence, function, top) + _ON_A_THREAD, overlap)
    if evidence.in_train:
        more = more if has_loader else None
        if more and (cause == "python" or is_threaded):
            return _with_gain(more, "in other processes, earlier")
        if not is_threaded:
            if more and more.saves > 1.2 * overlap:
                fix = thread.fix + _OR_WORKERS + more.fix
                thread = replace(thread, fix=fix)
            return _with_gain(thread, "on another thread, earlier")
    why = _CAUSES.get(cause, "")
    if cause == "python" or is_threaded:
        if more is None:
            return Remedy("", workers.CHEAPER, seconds)
        why = "One thread does not keep up, so workers help" if is_threaded else why
        return Remedy(why, _INTO_A_DATASET * (not has_loader) + more.fix, more.saves)
    if has_loader and more and more.saves > 1.2 * overlap:
        fix = thread.fix + _OR_WORKERS + more.fix
        return Remedy(why, fix, more.saves)
    return replace(thread, why=why)


def _with_gain(remedy: Remedy, where: str) -> Remedy:
    why = f"{remedy.why} would make the run up to {{gain}}× as fast, by running your loading code"
    return replace(remedy, why=f"{why} {where}")


def _on_a_thread(evidence: Evidence, function: str, top: Stack) -> str:
    if evidence.in_train:
        return "perfnb.train(..., prefetch=2)  # or --prefetch 2"
    if calls(top, "DataLoaderIter.__next__") or not function.isidentifier() or _is_iterated(top):
        return "for batch in perfnb.prefetch(loader): ..."
    return _WRAP_FUNCTION.format(call=function).strip()


def _is_iterated(stack: Stack) -> bool:
    own = [frame for frame in stack.frames if frame.origin == USER]
    return len(own) > 1 and own[-2].source.startswith("for ")
