"""`stall`, `logging` and `sync`: what a loop does besides training."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from perfnb.analysis.blame import COMPUTE, Site, is_computing, logger_in, seconds_in
from perfnb.analysis.findings import fixes, waits
from perfnb.analysis.findings.evidence import MIN_SECONDS, Evidence, duration
from perfnb.analysis.step_times import MIN_STALL_SECONDS
from perfnb.records.diagnosis import AFTER, USER, Finding, Stack

MIN_STALL_SHARE, MIN_STEADY_SHARE, MIN_LOGGING_SHARE, MIN_SYNC_SHARE = 0.05, 0.15, 0.03, 0.05
MIN_STEADY_SECONDS = 0.001
MIN_ONE_OFF_SECONDS = 0.5
_MIN_SAMPLED_SECONDS = 0.02
_EARLY_GAPS = 12
_PART_OF_TRAINING = (
    "torch.nn.utils",
    "torch.optim",
    "torch.amp",
    "torch.autograd",
    "torch.distributed",
    "perfnb.training",
    "perfnb.distributed",
)
_COMPILER = "torch._dynamo.convert_frame"

_RECOMPILES = "model = torch.compile(model, dynamic=True)  # or pad the batches to one shape"


def stalls(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.has_steps:
        return
    stacks = [s for s in evidence.stacks("other", *COMPUTE) if not _is_spoken_for(evidence, s)]
    at_the_end = {site: mine for site, _, mine in evidence.sites.group(evidence.stacks(AFTER))}
    for site, where, mine in evidence.sites.group(stacks):
        by_step: Counter[int] = Counter()
        for stack in mine:
            by_step.update(stack.slow_steps)
        pauses = {step: s for step, s in sorted(by_step.items()) if s >= MIN_STALL_SECONDS}
        between = not any(map(is_computing, mine))
        if pauses and sum(pauses.values()) >= (0.5 if between else 0.8) * seconds_in(mine):
            after = seconds_in(at_the_end.get(site, ()))
            yield from _now_and_then(evidence, site, where, mine, pauses, after)
        elif between and site.own and not _is_tensor_work(mine):
            seconds = evidence.timed(mine)
            each = seconds / evidence.steps
            if seconds >= MIN_STEADY_SHARE * evidence.loop and each >= MIN_STEADY_SECONDS:
                what = f"Each step spends {duration(each)} outside the model, in {where}"
                fix = fixes.for_stall(mine, site, period=1)
                yield evidence.finding("stall", where, seconds, what, fix)


def _is_tensor_work(stacks: list[Stack]) -> bool:
    """Between the model and its backward pass, a few long calls into C are the loss."""
    states = sum((Counter(stack.states) for stack in stacks), Counter[str]())
    in_loss = all(stack.phase == "forward" for stack in stacks)
    return in_loss and 2 * states["native"] >= states.total()


def _now_and_then(
    evidence: Evidence,
    site: Site,
    where: str,
    stacks: list[Stack],
    pauses: Mapping[int, float],
    after: float,
) -> Iterator[Finding]:
    """`after` is the time that the same code took after the last step."""
    between = not any(map(is_computing, stacks))
    when, period = _rhythm(list(pauses), len(evidence.record.steps))
    typical = _typical_pause(evidence, stacks, list(pauses)[:1000])
    seconds = evidence.timed(stacks) + min(after, typical)
    compiles = any(f.origin.startswith(_COMPILER) for stack in stacks for f in stack.frames)
    if all(stack.phase == "other" for stack in stacks):
        is_real = len(pauses) + (after > 0) >= 2 or typical >= MIN_ONE_OFF_SECONDS
    else:  # a busy machine also holds the model up, but keeps no rhythm
        is_real = compiles or (period is not None and len(pauses) >= 3)
    if not is_real or typical <= 0 or seconds < max(MIN_STALL_SHARE * evidence.loop, MIN_SECONDS):
        return
    what = f"{when} {duration(typical)} in {where}"
    if compiles:
        what, fix = f"{what}, compiling", _RECOMPILES
    elif between:
        fix = fixes.for_stall(stacks, site, period)
    else:
        fix = f"# See what {site.function} does only in those steps, and make that cheaper."
    yield evidence.finding("stall", where, seconds, what, fix)


def _typical_pause(evidence: Evidence, stacks: list[Stack], steps: list[int]) -> float:
    """The rows know how long those steps paused. Samples tell how much of that was this code's."""
    column = "other" if all(stack.phase == "other" for stack in stacks) else "wall"
    pause = statistics.median(evidence.record.steps.pick(steps)[column]) - evidence.usual[column]
    if column == "wall":
        return float(pause)
    chosen = set(steps)

    def within(some: list[Stack]) -> float:
        return sum(s for stack in some for step, s in stack.slow_steps.items() if step in chosen)

    return float(pause * within(stacks) / within(evidence.stacks("other")))


def _is_spoken_for(evidence: Evidence, stack: Stack) -> bool:
    """By another rule, or as a part of training, such as clipping."""
    if not stack.seconds or logger_in(stack.frames) or evidence.is_wait(stack):
        return True
    called = _below_user(stack)
    return not is_computing(stack) and bool(called) and called[0].startswith(_PART_OF_TRAINING)


def _below_user(stack: Stack) -> list[str]:
    origins = [frame.origin for frame in stack.frames]
    return origins[len(origins) - origins[::-1].index(USER) :] if USER in origins else origins


def _rhythm(steps: list[int], last: int) -> tuple[str, int | None]:
    """How to begin the sentence, and the period if there is one."""
    if len(steps) == 1:
        return f"Step {steps[0]:,} stalls", None
    gaps = [b - a for a, b in pairwise(steps)]
    # A pause that no sample fell in leaves a gap of several periods. Early ones are seldom missed.
    early = gaps[:_EARLY_GAPS]
    period, count = Counter(early).most_common(1)[0]
    if (
        period > 1
        and count >= len(early) / 3
        and sum(g % period == 0 for g in gaps) >= 0.7 * len(gaps)
    ):
        teens = period % 100 in (11, 12, 13)
        suffix = "th" if teens else {1: "st", 2: "nd", 3: "rd"}.get(period % 10, "th")
        return f"Every {period:,}{suffix} step stalls", period
    return f"At least {len(steps):,} of {last:,} steps stall about", None


def logging(evidence: Evidence) -> Iterator[Finding]:
    # In Lightning, callbacks run inside the optimizer's step.
    stacks = [s for s in evidence.stacks("other", *COMPUTE) if logger_in(s.frames)]
    stacks = [stack for stack in stacks if not evidence.is_wait(stack)]
    seconds = evidence.timed(stacks)
    if seconds < MIN_LOGGING_SHARE * evidence.loop or seconds_in(stacks) < _MIN_SAMPLED_SECONDS:
        return
    site, where, mine = evidence.sites.group(stacks)[0]
    library = (logger_in(mine[0].frames) or "").removeprefix("torch.utils.").partition(".")[0]
    each = f" {duration(seconds / evidence.steps)} a step" if evidence.has_steps else " time"
    what = f"Logging through {library} takes{each}, mostly in {where}"
    yield evidence.finding("logging", where, seconds, what, fixes.quieter(mine, site))


def syncs(evidence: Evidence) -> Iterator[Finding]:
    """A wait for a busy device loses nothing. What is lost is the device's idle time after it."""
    if not evidence.on_cuda:
        return
    stacks = list(filter(waits.reads_back, evidence.stacks("other", "forward")))
    waited = seconds_in(stacks)
    # A copy to the device fills the time between steps whether or not the host has waited.
    copying = seconds_in(
        s for s in evidence.stacks("data", "other") if waits.copies(s) and not waits.reads_back(s)
    )
    idle = min(waited, evidence.seconds["data"] + evidence.seconds["other"] - copying)
    if idle >= MIN_SYNC_SHARE * evidence.loop and waited >= _MIN_SAMPLED_SECONDS:
        _, where, mine = evidence.sites.group(stacks)[0]
        what = (
            f"The host waits {duration(waited / evidence.steps)} a step for the GPU in {where}, "
            "and the GPU then idles until the next batch"
        )
        yield evidence.finding("sync", where, idle, what, fixes.without_sync(mine))
