"""`stall`, `logging` and `sync`: what a loop does besides training."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from perfnb.analysis.findings.evidence import MIN_SECONDS, Evidence, duration
from perfnb.analysis.pace import MIN_STALL_SECONDS
from perfnb.analysis.sites import COMPUTE, Site, logger_in, seconds_in
from perfnb.records.diagnosis import USER, Finding, Stack

MIN_STALL_SHARE, MIN_STEADY_SHARE, MIN_LOGGING_SHARE, MIN_SYNC_SHARE = 0.05, 0.15, 0.03, 0.05
MIN_STEADY_SECONDS = 0.001
MIN_ONE_OFF_SECONDS = 0.5
_MIN_SAMPLED_SECONDS = 0.02
_EARLY_GAPS = 12
_PART_OF_TRAINING = ("torch.nn.utils", "torch.optim", "torch.amp", "perfnb.training")
_COMPILER = "torch._dynamo.convert_frame"
_SYNCS = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(|\b(float|int|bool)\(")

_LESS_OFTEN = """
if step % {period} == 0:  # in place of {now}
    {call}
"""
_IN_BACKGROUND = """
# Or, if it only writes or uploads, hand a copy to a thread:
pool = concurrent.futures.ThreadPoolExecutor(1)  # before the loop
pool.submit(torch.save, copy.deepcopy(model.state_dict()), path)
"""
_RECOMPILES = "model = torch.compile(model, dynamic=True)  # or pad the batches to one shape"
_NO_SYNC = """
total += loss.detach()  # stays on the device
if step % 100 == 0:
    print(total.item())
"""


def stalls(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.has_steps:
        return
    stacks = [s for s in evidence.stacks("other", *COMPUTE) if not _is_spoken_for(evidence, s)]
    for site, where, mine in evidence.sites.group(stacks):
        by_step: Counter[int] = Counter()
        for stack in mine:
            by_step.update(stack.slow_steps)
        after = by_step.pop(len(evidence.record.steps), 0)
        pauses = {step: s for step, s in sorted(by_step.items()) if s >= MIN_STALL_SECONDS}
        in_loop = seconds_in(mine) - after
        between = all(stack.phase == "other" for stack in mine)
        if pauses and sum(pauses.values()) >= (0.5 if between else 0.8) * in_loop:
            yield from _now_and_then(evidence, site, where, mine, pauses, after > 0)
        elif between and site.own:
            seconds = evidence.timed(mine) * in_loop / seconds_in(mine)
            each = seconds / evidence.steps
            if seconds >= MIN_STEADY_SHARE * evidence.loop and each >= MIN_STEADY_SECONDS:
                what = f"Each step spends {duration(each)} outside the model, in {where}"
                fix = _LESS_OFTEN.format(period=100, now="every step", call=_call(mine, site))
                yield evidence.finding("stall", where, seconds, what, fix)


def _now_and_then(
    evidence: Evidence,
    site: Site,
    where: str,
    stacks: list[Stack],
    pauses: Mapping[int, float],
    also_at_the_end: bool,
) -> Iterator[Finding]:
    seconds = evidence.timed(stacks)
    when, period = _rhythm(list(pauses), len(evidence.record.steps))
    between = all(stack.phase == "other" for stack in stacks)
    column = "other" if between else "wall"  # the rows know a pause better than the samples
    rows = evidence.record.steps.pick(list(pauses)[:1000])[column]
    typical = statistics.median(rows) - evidence.usual[column]
    compiles = any(f.origin.startswith(_COMPILER) for stack in stacks for f in stack.frames)
    if between:
        is_real = len(pauses) + also_at_the_end >= 2 or typical >= MIN_ONE_OFF_SECONDS
    else:  # a busy machine also holds the model up, but keeps no rhythm
        is_real = compiles or (period is not None and len(pauses) >= 3)
    if not is_real or typical <= 0 or seconds < max(MIN_STALL_SHARE * evidence.loop, MIN_SECONDS):
        return
    what = f"{when} {duration(typical)} in {where}"
    if compiles:
        what, fix = f"{what}, compiling", _RECOMPILES
    elif between:
        now, call = period or "more often", _call(stacks, site)
        fix = _LESS_OFTEN.format(period=10 * (period or 100), now=now, call=call)
        if re.search("save|checkpoint|dump|upload", site.function):
            fix += _IN_BACKGROUND.lstrip()
    else:
        fix = f"# See what {site.function} does only in those steps, and do it less often."
    yield evidence.finding("stall", where, seconds, what, fix)


def _is_spoken_for(evidence: Evidence, stack: Stack) -> bool:
    """By another rule, or as a part of training, such as clipping."""
    if not stack.seconds or logger_in(stack.frames) or (evidence.on_cuda and _waits(stack)):
        return True
    called = _below_user(stack)
    return stack.phase == "other" and bool(called) and called[0].startswith(_PART_OF_TRAINING)


def _below_user(stack: Stack) -> list[str]:
    origins = [frame.origin for frame in stack.frames]
    return origins[len(origins) - origins[::-1].index(USER) :] if USER in origins else origins


def _call(stacks: list[Stack], site: Site) -> str:
    """The user's line that calls the site, or that is the site."""
    frames, function = max(stacks, key=lambda stack: stack.seconds).frames, site.function
    callers = (a.source for a, b in pairwise(frames) if b.function == function and a.source)
    line = next(callers, function if any(f.source == function for f in frames) else "...")
    return line.rpartition(": ")[2] if line.startswith("if ") else line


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
    if evidence.has_steps:  # what is printed after the last step is not the loop's
        last = len(evidence.record.steps)
        stacks = [s for s in stacks if s.slow_steps.get(last, 0) < s.seconds / 2]
    seconds = evidence.timed(stacks)
    if seconds < MIN_LOGGING_SHARE * evidence.loop or seconds_in(stacks) < _MIN_SAMPLED_SECONDS:
        return
    site, where, mine = evidence.sites.group(stacks)[0]
    library = (logger_in(mine[0].frames) or "").removeprefix("torch.utils.").partition(".")[0]
    call, frames = _call(mine, site), max(mine, key=lambda stack: stack.seconds).frames
    line = next((frame.source for frame in reversed(frames) if frame.source), "")
    if re.search(r"\.set_(postfix|description)\w*\(.+\)$", line):
        fix = f"{line[:-1]}, refresh=False)  # or only every 50th step"
    elif call.startswith("for ") or call == "...":
        fix = "# Have it refresh less often, as in:\ntqdm(loader, mininterval=1)"
        fix += "\nTQDMProgressBar(refresh_rate=50)  # for Lightning" * ("lightning" in library)
    else:
        fix = _LESS_OFTEN.format(period=50, now="every step", call=call)
    each = f" {duration(seconds / evidence.steps)} a step" if evidence.has_steps else " time"
    what = f"Logging through {library} takes{each}, mostly in {where}"
    yield evidence.finding("logging", where, seconds, what, fix)


def _waits(stack: Stack) -> bool:
    """Whether the host was in a line that reads a value off the device."""
    if not stack.frames:
        return False
    innermost = stack.frames[-1]
    by_name = innermost.function.endswith(("synchronize", "__format__", "__repr__"))
    return by_name or bool(innermost.origin == USER and _SYNCS.search(innermost.source))


def syncs(evidence: Evidence) -> Iterator[Finding]:
    """A wait for a busy device loses nothing. What is lost is the device's idle time after it."""
    if not evidence.on_cuda:
        return
    stacks = [stack for stack in evidence.stacks("other", "forward") if _waits(stack)]
    waited = seconds_in(stacks)
    idle = min(waited, evidence.seconds["data"] + evidence.seconds["other"])
    if idle >= MIN_SYNC_SHARE * evidence.loop and waited >= _MIN_SAMPLED_SECONDS:
        _, where, _ = evidence.sites.group(stacks)[0]
        what = (
            f"The host waits {duration(waited / evidence.steps)} a step for the GPU in {where}, "
            "and the GPU then idles until the next batch"
        )
        yield evidence.finding("sync", where, idle, what, _NO_SYNC)
