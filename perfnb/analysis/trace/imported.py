"""Makes a record of kind `trace` from an imported trace."""

from __future__ import annotations

import numpy as np

from perfnb.analysis.trace import host_code
from perfnb.analysis.trace.intervals import Intervals
from perfnb.analysis.trace.kernels import shown
from perfnb.analysis.trace.steps import Steps, find_steps
from perfnb.analysis.trace.summarize import summarize
from perfnb.records.imports.kineto import Kind, Trace
from perfnb.records.masking.text import mask_label
from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.spans import MAX_OTHER_SPANS, MAX_TRAINING_SPANS, STEP_END, TRAINING, Span
from perfnb.records.trace_summary import TraceSummary

_RAN_AHEAD = 1.05
_STEP_NOTES = {
    "optimizer": "The trace has no ProfilerStep marks, so each step ends with its optimizer.",
    "loader": "The trace has no step marks and no optimizer, so each batch counts as a step.",
    "": "The trace has no steps to tell apart; call the profiler's step() after each one.",
}


def as_record(trace: Trace, name: str, file_name: str) -> Record:
    """A trace does not say how many samples a step has, so its steps have 0."""
    steps = find_steps(trace)
    record = Record(name, kind="trace", status="finished", config={"trace": file_name})
    summary = record.trace = summarize(trace, steps)
    record.seconds |= {phase: spans.seconds for phase, spans in steps.phases.items()}
    if steps.count:
        edges = steps.edges
        columns = [steps.phases[phase].within(edges[:-1], edges[1:]) for phase in STEP_PHASES]
        for row in np.column_stack(columns).tolist():
            record.add_step(1, 0, *row)
    record.environment["device"] = _device_name(trace, summary)
    if (ranks := summary.hardware.get("world_size", 1)) > 1:
        record.config["world_size"] = ranks
    if not summary.gpus:
        record.ops = host_code.operators(trace, steps.host, steps.window)
    record.facts = {"op_steps": steps.count}
    record.spans = _spans(trace, steps, summary)
    record.notes = _notes(trace, steps, summary)
    return record


def _device_name(trace: Trace, summary: TraceSummary) -> str:
    if not summary.gpus:
        return "cpu"
    name = trace.properties.get(int(next(iter(summary.gpus))), {}).get("name")
    return shown(mask_label(name), 60) if name and isinstance(name, str) else "Unknown GPU"


def _spans(trace: Trace, steps: Steps, summary: TraceSummary) -> list[Span]:
    def spans_of(thread: str, name: str, intervals: Intervals) -> list[Span]:
        starts, lengths = intervals.starts - steps.edges[0], intervals.ends - intervals.starts
        first = np.column_stack([starts, lengths])[:MAX_OTHER_SPANS]
        return [(thread, name, start, length) for start, length in first.tolist()]

    own = [span for p, spans in steps.phases.items() for span in spans_of(TRAINING, p, spans)]
    ends = (steps.edges[1 : steps.count + 1] - steps.edges[0]).tolist()
    own += [(TRAINING, STEP_END, end, 0.0) for end in ends]
    others: list[Span] = []
    for gpu in summary.gpus:
        busy = steps.window & Intervals.of(trace.device[trace.device["track"] == int(gpu)])
        others += spans_of(f"GPU {gpu}", "busy", busy)
    own.sort(key=lambda span: span[2])
    others.sort(key=lambda span: span[2])
    return own[:MAX_TRAINING_SPANS] + others[:MAX_OTHER_SPANS]


def _notes(trace: Trace, steps: Steps, summary: TraceSummary) -> dict[str, str]:
    notes = {"trace": "The profiler slows the host down, most of all with stacks or shapes."}
    if summary.gpus:
        notes["trace"] += " Without it, the GPU may idle less. Phases are the host's time."
    elif trace.properties or (trace.host["kind"] == Kind.RUNTIME).any():
        notes["GPU"] = (
            "The trace holds no GPU work. If the job used a GPU, the phases show only how long "
            "launching took; trace it again with ProfilerActivity.CUDA."
        )
    about_steps = [_STEP_NOTES.get(steps.source, "")]
    if steps.had_empty_mark:
        about_steps.append("The last marked step is empty, and is counted with the one before.")
    if summary.steps and summary.work > _RAN_AHEAD * summary.window:
        about_steps.append(
            f"The host ran ahead, so these steps look {1 - summary.window / summary.work:.0%} "
            "shorter than the GPU work that they launched. Trace more steps to time them."
        )
    if text := " ".join(filter(None, about_steps)):
        notes["steps"] = text
    if len(summary.gpus) > 1:
        each = ", ".join(f"GPU {gpu} {share:.0%}" for gpu, share in summary.gpus.items())
        notes["GPU"] = f"Figures are means over {len(summary.gpus)} GPUs. Busy: {each}."
    tracks = np.unique(trace.host["track"][trace.host["kind"] == Kind.OPERATOR])
    if len({trace.processes[track] for track in tracks}) > 1:
        notes["processes"] = "The trace has several processes; steps and phases are those of one."
    if trace.unreadable:
        notes["trace"] += f" {trace.unreadable:,} of its events are damaged, and were left out."
    return notes
