"""`gc` and `threads`: settings of the whole process."""

from __future__ import annotations

from collections.abc import Iterator

from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.records.diagnosis import AFTER, WARM_UP, Finding

MIN_GC_SHARE, MIN_THREADS_SHARE = 0.05, 0.1

_FREEZE = """
import gc
gc.collect()
gc.freeze()  # just before the loop: later collections skip all that exists by now
"""


def collections(evidence: Evidence) -> Iterator[Finding]:
    pauses = evidence.facts["gc"]
    seconds = min(pauses["seconds"], evidence.record.wall)
    outside = "setup", WARM_UP, AFTER
    stacks = [s for s in evidence.record.stacks if s.collecting and s.phase not in outside]
    groups = evidence.sites.group(stacks)
    asked = groups and any("collect(" in frame.source for s in groups[0][2] for frame in s.frames)
    # Any process that has imported torch pays for a full collection now and then.
    avoidable = seconds if asked else seconds - sum(pauses["longest"])
    if not seconds or avoidable < MIN_GC_SHARE * max(evidence.loop, seconds):
        return
    where = groups[0][1] if groups else "the garbage collector"
    what = (
        f"Python's garbage collector paused the loop {pauses['count']:,} times, for up to "
        f"{duration(max(pauses['longest']))}" + (f", mostly set off by {where}" if groups else "")
    )
    fix = "# Take gc.collect() out of the loop, or make it cheap:" * bool(asked) + _FREEZE
    if not pauses["full"]:  # freezing spares only the full collections
        fix = "import gc\ngc.set_threshold(100_000)  # collect young objects less often"
    yield evidence.finding("gc", where, seconds, what, fix)


def threads(evidence: Evidence) -> Iterator[Finding]:
    count, cores = evidence.facts["threads"], evidence.facts["cores"]
    if count <= cores or evidence.on_device:
        return
    thread = evidence.facts["thread"]
    elsewhere = evidence.seconds["data"] + evidence.seconds["other"]
    idle = thread["wall"] - thread["cpu"] - elsewhere  # at least this much fell in the model
    seconds = min(idle, evidence.loop - elsewhere)
    if seconds >= MIN_THREADS_SHARE * evidence.loop:
        what = (
            f"torch runs {count} threads where this process may use {cores} "
            f"core{'s' * (cores > 1)}, so the training thread waits for its turn"
        )
        fix = f"torch.set_num_threads({cores})"
        yield evidence.finding("threads", "torch.get_num_threads()", seconds, what, fix)
