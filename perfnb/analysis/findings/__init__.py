"""The rules: pure functions from a record's evidence to findings."""

from __future__ import annotations

from perfnb.analysis.findings import between, inputs, layers, learning, memory, process
from perfnb.analysis.findings.evidence import Evidence
from perfnb.records.diagnosis import Finding
from perfnb.records.record import Record

RULES = (
    inputs.waiting,
    inputs.validation_waiting,
    layers.out_of_proportion,
    between.stalls,
    between.logging,
    between.syncs,
    process.collections,
    process.threads,
    memory.page_faults,
    memory.growth,
)


def can_judge(record: Record) -> bool:
    """Whether "no findings" means that nothing is worth fixing."""
    return bool(record.facts) and Evidence(record).is_enough


def diagnose(record: Record) -> list[Finding]:
    """A run that is not learning hears that first; the rest come largest first."""
    evidence = Evidence(record)
    rules = RULES if evidence.is_enough else (memory.growth,)
    costs = sorted((f for rule in rules for f in rule(evidence)), key=lambda f: -f.share)
    return learning.not_learning(record) + costs
