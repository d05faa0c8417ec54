"""`sync`: reading a value from the GPU leaves the GPU idle. For a traced run, see `gpu_idle`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from perfnb.analysis.blame import seconds_in
from perfnb.analysis.findings.device_waits import copies, reads_back
from perfnb.analysis.findings.evidence import MIN_SAMPLED_SECONDS, Evidence
from perfnb.analysis.findings.source_line import SourceLine
from perfnb.records.diagnosis import Finding

MIN_SHARE = 0.05
_ON_DEVICE = """\
# If the next step does not need this value, keep it on the device with .detach(), and read
# all the values at once when the epoch ends."""


def syncs(evidence: Evidence) -> Iterator[Finding]:
    """Report the device's idle time after the wait. The wait for a busy device costs nothing."""
    if not evidence.on_cuda:
        return
    stacks = list(filter(reads_back, evidence.stacks("other", "forward")))
    waited = seconds_in(stacks)
    # A copy to the device fills the time between steps whether or not the host has waited.
    copying = seconds_in(
        s for s in evidence.stacks("data", "other") if copies(s) and not reads_back(s)
    )
    idle = min(waited, evidence.seconds["data"] + evidence.seconds["other"] - copying)
    if idle >= MIN_SHARE * evidence.loop and waited >= MIN_SAMPLED_SECONDS:
        _, where, mine = evidence.sites.group(stacks)[0]
        what = (
            f"The host waits {evidence.per_step(waited)} a step for the GPU in {where}, "
            "and the GPU then idles until the next batch"
        )
        yield evidence.finding("sync", where, idle, what, keep_on_device(SourceLine(mine)))


def keep_on_device(line: SourceLine | None) -> str:
    if line is None or line.is_masked:
        return _ON_DEVICE
    match line.statement:
        case ast.AugAssign(value=ast.Call(func=ast.Attribute(attr="item") as read)) as total:
            read.attr = "detach"
            remark = "stays on the device; call .item() after the loop"
            return line.in_place(f"{ast.unparse(total)}  # {remark}")
    return _ON_DEVICE
