"""Stored runs and benchmarks whose times are known, for comparing."""

import itertools
from datetime import UTC, datetime, timedelta

import numpy as np

from perfnb.records import store
from perfnb.records.record import STEP_PHASES, Record
from perfnb.records.run import Run
from perfnb.records.writer import StoreWriter

CONFIG = {
    "model": "mlp",
    "data": "digits",
    "plain": False,
    "prefetch": "auto",
    "cache": True,
    "kernels": "auto",
    "precision": "float32",
    "accumulate": 1,
    "image_size": None,
    "epochs": None,
    "steps": None,
}
_ticks = itertools.count()


def _record(name, status, config, environment=()):
    started = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=next(_ticks))
    machine = {"cpu": "one", "cores": 2, "device": "cpu", "threads": 2, **dict(environment)}
    error = "ValueError: mine" if status == "failed" else None
    kind = "profile" if config.get("profile") else "train"
    return Record(
        name,
        started=started,
        kind=kind,
        status=status,
        error=error,
        config=config,
        environment=machine,
    )


def stored(record):
    StoreWriter(store.home()).update(record)
    return Run(record)


def record(
    name,
    scale=1.0,
    *,
    steps=30,
    batch=8,
    waits=1.0,
    status="finished",
    environment=(),
    curve=lambda step: 1 / (1 + step),
    **config,
):
    """A step is `waits` ms of data and 1 ms of each other phase, times `scale`; the first, 50×.

    `curve` gives the training loss for an array of steps.
    """
    made = _record(name, status, {**CONFIG, "batch_size": batch, **config}, environment)
    phases = np.tile(np.array([waits, 1, 1, 1, 1]) * scale * 1e-3, (steps, 1))
    phases[:1] *= 50
    made.steps.extend(np.column_stack([np.tile([1, batch], (steps, 1)), phases.sum(1), phases]))
    made.samples, made.step_seconds = batch * steps, float(phases.sum())
    made.seconds |= {"setup": scale, **dict(zip(STEP_PHASES, phases.sum(0).tolist(), strict=True))}
    made.metric_names = ["train/loss", "train/accuracy", "train/top5"]
    at = np.arange(0, steps, 10)
    for code, values in enumerate([curve(at), at / (5 + at), at / (1 + at)]):
        rows = np.broadcast_arrays(code, at, 1, values, 0)
        made.metrics.extend(np.column_stack(rows))
    if steps:
        made.add_metric("val/accuracy", 0.9 / max(1, scale), steps - 1, 1, True)
    return made


def modules(variable, own, **layers):
    """A Sequential of Linear layers, with the milliseconds that a step spends in each itself."""
    rows = [(variable, "Sequential", 0, own), *((p, "Linear", 1, ms) for p, ms in layers.items())]
    return [
        {"path": p, "type": kind, "depth": depth, "own_forward": ms / 2e3, "own_backward": ms / 2e3}
        for p, kind, depth, ms in rows
    ]


def run(name, scale=1.0, **options):
    return stored(record(name, scale, **options))


def in_turns(**scales):
    """Five runs of each name, taking turns, each within 1% of its scale."""
    generator = np.random.default_rng(0)
    for _ in range(5):
        for name, scale in scales.items():
            run(name, scale * generator.uniform(0.99, 1.01))


def benchmark(name, cases, *, suite="callables", status="finished", errors=(), repeats=None):
    """`cases` has, by case and by candidate, the times of its rounds. The first is the baseline."""
    longest = max(len(times) for members in cases.values() for times in members.values())
    config = {"suite": suite, "repeats": repeats or longest, "candidates": []}
    made = _record(name, status, config)
    made.kind = "bench"
    for case, members in cases.items():
        for at, (candidate, times) in enumerate(members.items()):
            role = "candidate" if at else "baseline"
            entry = {"case": case, "name": candidate, "role": role, "bytes": 0}
            failure = {"error": "ValueError: mine"} if candidate in errors else {}
            config["candidates"].append(entry | failure)
            for turn, seconds in enumerate([9.0, *times]):
                made.add_metric(f"{case} | {candidate}", seconds, turn, 1, False)
    return stored(made)


def proven_tuning(record, snippet, line):
    """Turn a profile's record into the result of a `tune` that halved the step."""
    from perfnb.analysis.compare.tune_result import Attempt, Outcome, Tuning

    attempt = Attempt({"fused": True}, "faster", "a remark " * 6, 2, 1.9, 2.1, 8, helped=True)
    outcome = Outcome({}, {"fused": True}, {"fused optimizer": attempt}, snippet=snippet, line=line)
    record.kind = "tune"
    record.config |= outcome.as_config(60)
    for turn in range(9):
        record.add_metric("call | baseline", 2 + turn % 2 / 100, turn, 1, False)
        record.add_metric("call | tuned", 1 + turn % 3 / 100, turn, 1, False)
    return Tuning(record)
