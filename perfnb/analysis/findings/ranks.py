"""`straggler`, and the findings of a run of several processes."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace

from perfnb.analysis.findings.evidence import MIN_SECONDS, Evidence, duration
from perfnb.records.diagnosis import Finding
from perfnb.records.ranks import OWN_PHASES, own_seconds
from perfnb.records.record import Record

MIN_SHARE = 0.15
MIN_SECONDS_A_STEP = 0.001
_MORE_SAMPLES = 1.1
_ECHOES = ("stall", "module", "sync")
"""Kinds that a rank may find in what is only its wait for another."""
_EXPLAINS = {"data": ("input",), "other": ("stall", "logging", "gc"), "validation": ("input",)}
_DOING = {
    "data": "loading data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "validation": "validating",
    "other": "between steps",
}
_FIXES = {
    "data": "# Give rank {rank} a share as cheap to load as the others', or more loader workers.",
    "validation": "# Share the validation data out among the ranks, or validate less often.",
    "other": "# Do what only rank {rank} does less often, or on a thread.",
}
_SLOW_MACHINE = (
    "# Look for other work or fewer threads on rank {rank}'s machine, and for larger inputs in its"
    " share."
)
_MORE_WORK = "# Give every rank batches of the same size, and as many of them."


def of_all_ranks(whole: Record) -> list[Finding]:
    """Each finding once, with the ranks that have it, unless all do."""
    found = list(stragglers(whole))
    held: dict[tuple[str, str], dict[int, Finding]] = {}
    for rank, own in enumerate(whole.ranks):
        is_waiting = bool(found) and found[0].where != f"rank {rank}"
        for finding in own.findings:
            if not (is_waiting and finding.kind in _ECHOES):
                held.setdefault((finding.kind, finding.where), {})[rank] = finding
    for by_rank in held.values():
        largest = max(by_rank.values(), key=lambda finding: finding.share)
        if len(by_rank) == len(whole.ranks):
            found.append(largest)
        elif not (found and found[0].kind == "straggler" and largest.fix == found[0].fix):
            ranks = f"Rank{'s' * (len(by_rank) > 1)} {', '.join(map(str, by_rank))}"
            found.append(replace(largest, message=f"{ranks}: {largest.message}"))
    return sorted(found, key=lambda finding: -finding.share)


def stragglers(whole: Record) -> Iterator[Finding]:
    """The rank that waits least is the one that is waited for."""
    times = {rank: own_seconds(own) for rank, own in enumerate(whole.ranks) if own.waits}
    if len(times) < 2:
        return
    rank = min(times, key=lambda rank: times[rank]["waiting"])
    slow, own = times.pop(rank), whole.ranks[rank]
    usual = {key: statistics.median(t[key] for t in times.values()) for key in slow}
    extra = {phase: slow[phase] - usual[phase] for phase in OWN_PHASES}
    seconds, steps = (
        min(usual["waiting"] - slow["waiting"], sum(extra.values())),
        len(own.steps) - 1,
    )
    if steps < 1 or seconds < max(
        MIN_SHARE * sum(usual.values()), MIN_SECONDS, MIN_SECONDS_A_STEP * steps
    ):
        return
    phase = max(extra, key=extra.__getitem__)
    why = f"it spends {duration(extra[phase] / steps)} more {_DOING[phase]}"
    fix = _FIXES.get(phase, _SLOW_MACHINE).format(rank=rank)
    samples = statistics.median(whole.ranks[other].samples for other in times)
    kinds = _EXPLAINS.get(phase, ("threads", "page-faults", "stall"))
    # More samples explain it only if the time for each is about the same.
    per_sample = sum(slow[p] for p in OWN_PHASES) * samples / max(1, own.samples)
    if own.samples > _MORE_SAMPLES * samples and per_sample < 1.5 * sum(
        usual[p] for p in OWN_PHASES
    ):
        phase, fix = "samples", _MORE_WORK
        why = f"it has {own.samples:,} samples to their {samples:,.0f}"
    else:
        evidence = Evidence(own)
        if groups := evidence.sites.group(evidence.stacks(phase)):
            why += f", mostly in {groups[0][1]}" * (groups[0][0].own or phase == "data")
        fix = next((finding.fix for finding in own.findings if finding.kind in kinds), fix)
    what = f"The other ranks wait {duration(seconds / steps)} a step for rank {rank}, since {why}"
    yield replace(
        Evidence(whole).finding("straggler", f"rank {rank}", seconds, what, fix), cause=phase
    )
