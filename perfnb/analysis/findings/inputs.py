"""`input`: the loop waits for its data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from perfnb.analysis.findings import stages
from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.analysis.sites import seconds_in
from perfnb.records.diagnosis import USER, Finding, Stack

MIN_SHARE = 0.1
MIN_BLOCKED, MIN_COMPUTING, MIN_IN_TORCH = 0.0005, 0.0015, 0.005
"""Seconds a batch. Below these, a thread or workers cost more than they save."""

_BEHIND = "They do not keep up; profile once with num_workers=0 to see why"
_STARTING = ("_MultiProcessingDataLoaderIter.__init__", "._shutdown_workers")
_CAUSES = {
    "blocked": "It blocks, so threads help",
    "python": "It computes in Python, so workers help",
    "native": "It computes outside Python, so a thread may help and workers will",
}
_WORKERS = """
loader = DataLoader(..., num_workers={workers}, persistent_workers=True)  # beside your arguments
# Random transforms draw other numbers in workers."""
_SHARDED = """
# Each worker would yield all of an IterableDataset, so give it a share in __iter__:
info = torch.utils.data.get_worker_info()
files = files[info.id :: info.num_workers] if info else files"""
_RACES = """
# If loading draws random numbers and so does the model, as in dropout, give loading a
# torch.Generator of its own first. Otherwise a seeded run will not repeat."""
_WRAP_FUNCTION = """
batches = iter(perfnb.prefetch({call}() for _ in itertools.count()))  # with its arguments
batch = next(batches)  # in the loop, in place of the call
"""


def waiting(evidence: Evidence) -> Iterator[Finding]:
    collecting = [s for s in evidence.record.stacks if s.phase == "data" and s.collecting]
    seconds = evidence.seconds["data"] - evidence.timed(collecting)
    stacks = evidence.stacks("data")
    groups = evidence.sites.group(stacks)
    if seconds < MIN_SHARE * evidence.loop or not groups:
        return
    of_images = list(filter(stages.is_of_images, stacks))
    if seconds_in(of_images) > seconds_in(stacks) / 2:
        yield stages.waiting(evidence, of_images, seconds)
        return
    starting = [stack for stack in stacks if _calls(stack, *_STARTING) and _has_workers(stack)]
    if seconds_in(starting) > seconds_in(stacks) / 2:
        what = "Starting and stopping the DataLoader's workers holds up each epoch"
        fix = "loader = DataLoader(..., persistent_workers=True)  # or num_workers=0"
        yield evidence.finding("input", "DataLoader", evidence.timed(starting), what, fix)
        return
    site, where, mine = groups[0]
    states = sum((Counter(stack.states) for stack in mine), Counter[str]())
    cause = max(states, key=states.__getitem__, default="")
    in_torch = not site.own and all(
        s.frames[-1].origin.startswith(("torch.", "perfnb.")) for s in mine
    )
    floor = MIN_IN_TORCH if in_torch else MIN_BLOCKED if cause == "blocked" else MIN_COMPUTING
    each, record = seconds / evidence.steps, evidence.record
    batches = record.samples / (record.config.get("batch_size") or math.inf)
    if seconds / max(evidence.steps, batches - 1) < floor:
        return
    unit = "step" if evidence.has_steps else "batch"
    what = f"Each {unit} waits {duration(each)} for data, {_place(where, mine)}"
    fix, saves = _remedy(evidence, site.function, mine, cause, seconds)
    advice = _BEHIND if any(map(_has_workers, mine)) else _CAUSES.get(cause)
    found = evidence.finding("input", where, seconds, what, fix, saves)
    yield replace(found, cause=cause, message=found.message + (f" {advice}." if advice else ""))


def validation_waiting(evidence: Evidence) -> Iterator[Finding]:
    stacks = [s for s in evidence.stacks("validation") if _calls(s, "DataLoaderIter.__next__")]
    stacks = [s for s in stacks if not s.frames[-1].origin.startswith("torch.") or _has_workers(s)]
    of_images = list(filter(stages.is_of_images, evidence.stacks("validation")))
    stacks = of_images or stacks
    spent = evidence.record.seconds["validation"]
    seconds = min(spent, seconds_in(stacks))
    if seconds >= MIN_SHARE * (evidence.loop + spent) and not evidence.on_cuda:
        _, where, mine = evidence.sites.group(stacks)[0]
        what = f"Validation waits {duration(seconds)} for data, {_place(where, mine)}"
        fix = "val_batches = list(val_loader)  # once, if they fit in memory; or give it workers"
        if of_images:
            where, what = "perfnb.images", f"Validation waits {duration(seconds)} for images"
            fix = "val = list(perfnb.images(..., train=False))  # once, if they fit in memory"
        yield evidence.finding("input", where, seconds, what, fix)


def _place(where: str, stacks: list[Stack]) -> str:
    return (
        f"from workers that run {where}" if any(map(_has_workers, stacks)) else f"mostly in {where}"
    )


def _calls(stack: Stack, *functions: str) -> bool:
    return any(frame.function.endswith(functions) for frame in stack.frames)


def _has_workers(stack: Stack) -> bool:
    return any(frame.function.startswith("_MultiProcessingData") for frame in stack.frames)


def _remedy(
    evidence: Evidence, function: str, stacks: list[Stack], cause: str, seconds: float
) -> tuple[str, float]:
    """The fix, and the most that it could save."""
    cores = evidence.facts["cores"]
    top = max(stacks, key=lambda stack: stack.seconds)
    workers = _WORKERS.format(
        workers=max(4, cores) if cause == "blocked" else min(8, max(2, cores))
    )
    workers = workers.strip() + _SHARDED * _calls(top, "_IterableDatasetFetcher.fetch")
    if _has_workers(top):
        more = "loader = DataLoader(..., num_workers=2 * loader.num_workers)"
        return more + ("" if cause == "blocked" else f"  # if the {cores} cores allow"), seconds
    has_loader = _calls(top, "DataLoaderIter.__next__")
    if cause == "python" or _calls(top, "Stage._dequeue"):
        moved = "" if has_loader else "# Move this work into a Dataset's __getitem__, and then:\n"
        return moved + workers, seconds
    # One thread hides loading behind the rest of the step, and no more.
    overlap = min(seconds, evidence.loop - seconds)
    if evidence.in_train:
        fix = "perfnb.train(..., prefetch=2)"
    elif has_loader or not function.isidentifier() or _is_iterated(top):
        fix = "for batch in perfnb.prefetch(loader): ..."
    else:
        fix = _WRAP_FUNCTION.format(call=function).strip()
    fix += _RACES
    if has_loader and seconds > 1.2 * overlap:
        return f"{fix}\n# One thread cannot hide it all; several readers can:\n{workers}", seconds
    return fix, overlap


def _is_iterated(stack: Stack) -> bool:
    own = [frame for frame in stack.frames if frame.origin == USER]
    return len(own) > 1 and own[-2].source.startswith("for ")
