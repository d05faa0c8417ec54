"""Finds the training thread, its steps and its phases in a trace's host events."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from perfnb.analysis.trace.intervals import Intervals
from perfnb.records.imports.kineto import Events, Kind, Trace
from perfnb.records.rows import Floats

STEP_MARK = r"^ProfilerStep#"
DATA = r"^enumerate\(Data(Loader|Pipe)\)|train_dataloader_next$|^(?i:data[_ ]?load(er|ing)?)$"
_STEP, _ZERO_GRAD = r"^Optimizer\.step#", r"^Optimizer\.zero_grad#"
_NODE = r"^autograd::engine::evaluate_function|^torch\.distributed\.ddp\.reducer::"
_OLD_NODE = r"^[\w:]*(Backward\d*|AccumulateGrad)$"
_NOT_THE_MODEL = (
    r"^profiler::|^aten::(to|_to_copy|copy_|item|empty.*"
    r"|_local_scalar_dense|is_nonzero|detach_?|zeros|zero_|lift_fresh|pin_memory|is_pinned|index"
    r"|slice|select|stack|rand(int|perm|n)?|random_|record_stream)$"
)
"""Operators that make, copy or read a batch. None of them begins a forward pass."""
_EXTRA_WORK = 1.2


@dataclass
class Steps:
    edges: Floats
    """The start of each step, and the end of the last. With no steps, the trace's start and end."""
    source: str
    """`marks`, `optimizer`, `loader`, or empty if the trace has no steps to tell apart."""
    phases: dict[str, Intervals]
    """By STEP_PHASES. They do not overlap, and together they fill the window."""
    host: Events
    """The events of the training thread and of the threads that run its backward pass."""
    had_empty_mark: bool = False

    @property
    def window(self) -> Intervals:
        return Intervals(self.edges[:1], self.edges[-1:])

    @property
    def count(self) -> int:
        return len(self.edges) - 1 if self.source else 0


def find_steps(trace: Trace) -> Steps:
    thread = _training_thread(trace)
    main = trace.host[trace.host["track"] == thread]
    host, nodes = _with_backward_threads(trace, thread)
    data, stepping, zeroing = (
        Intervals.of(main[trace.named(main, names)]) for names in (DATA, _STEP, _ZERO_GRAD)
    )
    operators = _outermost_operators(trace, main)
    operators = operators[~(nodes | data | zeroing).contains(operators["start"])]
    backward = _bridged(nodes, operators["start"], data.starts, stepping.starts, stepping.ends)

    marks = main[trace.named(main, STEP_MARK)]
    had_empty_mark = False
    if len(marks) and marks["end"].max() > marks["start"].min():
        starts = np.unique(marks["start"])
        # Leaving the profiler just after `step()` ends one more step, in which nothing ran.
        had_empty_mark = len(starts) > 1 and not _does_work(
            trace, host, starts[-1], marks["end"].max()
        )
        starts = starts[: len(starts) - had_empty_mark]
        edges, source = np.append(starts, marks["end"].max()), "marks"
    else:
        edges, source = _unmarked(trace, host, data, backward, stepping)

    boundaries = [edges, data.ends, stepping.starts, stepping.ends, backward.ends]
    if not len(backward):  # inference; in an optimizer's step, operators are not the model's
        operators = operators[~stepping.contains(operators["start"])]
    forward = _forward(operators, np.unique(np.concatenate(boundaries)), backward)
    phases, rest = {}, Intervals(edges[:1], edges[-1:])
    # With a closure, as in Lightning and LBFGS, forward and backward run inside the optimizer.
    for phase, spans in (
        ("data", data),
        ("backward", backward),
        ("forward", forward - zeroing),
        ("optimizer", stepping | zeroing),
    ):
        phases[phase], rest = rest & spans, rest - spans
    return Steps(edges, source, phases | {"other": rest}, host, had_empty_mark)


def typical_steps(steps: Steps) -> Steps:
    """The longest stretch without a step that did much extra work, such as validation."""
    operators = steps.host["start"][steps.host["kind"] == Kind.OPERATOR]
    counts = np.diff(np.searchsorted(operators, steps.edges))
    limit = _EXTRA_WORK * np.sort(counts)[(len(counts) - 1) // 2]
    stretches = itertools.groupby(range(len(counts)), lambda step: counts[step] <= limit)
    longest = max((list(members) for is_typical, members in stretches if is_typical), key=len)
    kept = replace(steps, edges=steps.edges[longest[0] : longest[-1] + 2])
    return replace(kept, phases={p: spans & kept.window for p, spans in steps.phases.items()})


def _training_thread(trace: Trace) -> int:
    host = trace.host
    for names in (STEP_MARK, _STEP, DATA):
        if len(found := host[trace.named(host, names)]):
            return int(np.bincount(found["track"]).argmax())
    in_backward = np.isin(host["track"], host["track"][trace.named(host, f"{_NODE}|{_OLD_NODE}")])
    tracks = host["track"][~in_backward & (host["kind"] == Kind.OPERATOR)]
    return int(np.bincount(tracks if len(tracks) else host["track"], minlength=1).argmax())


def _with_backward_threads(trace: Trace, thread: int) -> tuple[Events, Intervals]:
    """The events of the threads that train, and the time in autograd's nodes."""
    own = [at for at, pid in enumerate(trace.processes) if pid == trace.processes[thread]]
    host = trace.host[np.isin(trace.host["track"], own)]
    is_node = trace.named(host, _NODE)
    if not is_node.any():
        is_node = trace.named(host, _OLD_NODE) & (host["kind"] == Kind.OPERATOR)
    threads = [thread, *np.unique(host["track"][is_node])]
    if not (host["kind"] == Kind.OPERATOR).any():  # a trace of CUDA alone does not tell them apart
        threads = np.unique(host["track"][trace.named(host, "Launch")]).tolist() or threads
    return host[np.isin(host["track"], threads)], Intervals.of(host[is_node])


def _outermost_operators(trace: Trace, events: Events) -> Events:
    """Those that may belong to a model."""
    events = events[events["kind"] == Kind.OPERATOR]
    events = events[trace.named(events, "::|Torch-Compiled|CompiledFunction")]
    is_outer = np.ones(len(events), bool)
    is_outer[1:] = events["start"][1:] >= np.maximum.accumulate(events["end"])[:-1]
    return events[is_outer & ~trace.named(events, _NOT_THE_MODEL)]


def _bridged(spans: Intervals, *obstacles: Floats) -> Intervals:
    """Joins neighbouring intervals, unless one of these times lies between them."""
    times = np.sort(np.concatenate(obstacles))
    after, until = spans.ends[:-1], spans.starts[1:]
    is_free = np.searchsorted(times, after) == np.searchsorted(times, until, "right")
    return spans | Intervals(after[is_free], until[is_free])


def _does_work(trace: Trace, host: Events, since: float, until: float = np.inf) -> bool:
    late = host[(host["start"] >= since) & (host["start"] < until)]
    return bool(trace.named(late, r"Launch|^aten::(?!zeros$|empty$|zero_$|fill_$)").any())


def _unmarked(
    trace: Trace, host: Events, data: Intervals, backward: Intervals, stepping: Intervals
) -> tuple[Floats, str]:
    """A step ends with its last optimizer or, if there is none, with the next fetch."""
    # With `with_stack`, the frames that enclose the profiler span its start-up and shutdown.
    events = np.concatenate([host[host["kind"] != Kind.PYTHON], trace.device])
    if not Intervals.of(events).seconds:
        events = np.concatenate([trace.host, trace.device])
    first, last = events["start"].min(), events["end"].max()
    if len(stepping):
        # Several optimizers may step on one batch, as in a GAN.
        takes_batches = 4 * len(data) >= len(stepping) and len(data) > 1
        between = data if takes_batches else backward - stepping
        ends = (_bridged(stepping, between.starts) if len(between) else stepping).ends
        # The queue is empty when a trace starts, so the steps last until it is empty again.
        launched = np.isin(trace.device["correlation"], host["correlation"][host["end"] < ends[-1]])
        finished = trace.device["end"][launched & (trace.device["correlation"] >= 0)]
        return np.array([first, *ends[:-1], finished.max(initial=ends[-1])]), "optimizer"
    # The last fetch of a pass finds the loader empty.
    fetches = data.starts[: len(data) - (len(data) and not _does_work(trace, host, data.ends[-1]))]
    if len(fetches) > 1:
        return np.array([first, *fetches[1:], last]), "loader"
    return np.array([first, last]), ""


def _forward(operators: Events, boundaries: Floats, backward: Intervals) -> Intervals:
    """From the first operator after a boundary to the backward pass, so the loss is included."""
    if not len(operators):
        return Intervals()
    if not len(backward):
        stretch = np.searchsorted(boundaries, operators["start"], "right")
        joined = stretch[1:] == stretch[:-1]
        gaps = Intervals(operators["end"][:-1][joined], operators["start"][1:][joined])
        return Intervals.of(operators) | gaps
    since = boundaries[np.maximum(0, np.searchsorted(boundaries, backward.starts) - 1)]
    first = np.append(operators["start"], np.inf)[np.searchsorted(operators["start"], since)]
    return Intervals(first, backward.starts)
