"""The rules that turn a record into findings. Each file is named after its kind of finding."""

from __future__ import annotations

from perfnb.analysis.findings import gc, input, logging, memory_growth, module, stall, sync, threads
from perfnb.analysis.findings.evidence import Evidence
from perfnb.analysis.findings.gpu import with_trace
from perfnb.analysis.findings.not_learning import learning_failures
from perfnb.analysis.findings.page_faults import repeated_faults
from perfnb.records.diagnosis import Finding
from perfnb.records.record import Record

RULES = (
    input.waiting,
    input.validation_waiting,
    module.out_of_proportion,
    stall.stalls,
    logging.slow_logging,
    sync.syncs,
    gc.collections,
    threads.too_many,
    repeated_faults,
    memory_growth.growth,
)
_HOWEVER_SHORT = (input.validation_waiting, memory_growth.growth)
"""These do not rest on the time of the training steps."""


def can_judge(record: Record) -> bool:
    """Whether "no findings" means that nothing is worth fixing."""
    return bool(record.facts) and Evidence(record).is_enough


def diagnose(record: Record) -> list[Finding]:
    """Return the run's findings: `not-learning` first, and the rest largest first."""
    evidence = Evidence(record)
    rules = RULES if evidence.is_enough else _HOWEVER_SHORT
    costs = [] if record.kind == "trace" else [f for rule in rules for f in rule(evidence)]
    if record.trace is not None and evidence.is_enough:
        costs = with_trace(evidence, record.trace, costs)
    return learning_failures(record) + sorted(costs, key=lambda finding: -finding.share)
