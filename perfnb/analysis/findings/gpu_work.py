"""`communication`, `precision` and `batch-size`: the GPU is busy for longer than it need be.

Each rule has one part of the busy time to itself. Less GPU work shortens a step only while the
host is waiting for it, so no gain exceeds the summary's `slack`.
"""

from __future__ import annotations

from collections.abc import Iterator

from perfnb.analysis.findings.traced import Traced
from perfnb.records.diagnosis import Finding

MIN_COMMUNICATION_SHARE, MIN_PRECISION_SHARE, MIN_UNFILLED_SHARE = 0.05, 0.1, 0.15
_SPEEDUP_IN_HALF = {"float32": 8, "tf32": 2}
"""The ratios of peak rates: float16 to float32 on a V100 or a T4, and to TF32 on an A100."""
_TENSOR_CORES, _NATIVE_BFLOAT16 = 7, 8
"""The compute capabilities from which NVIDIA's GPUs have these."""

_LESS_EXCHANGE = """
# This time includes waiting for the slowest rank, so first check that the ranks have equal work.
# With DistributedDataParallel, send the gradients in half precision, which rounds them:
#     from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
#     model.register_comm_hook(None, default_hooks.fp16_compress_hook)  # once, before training
# If you accumulate gradients, run all but the last backward pass under `with model.no_sync():`."""
_OR_TF32 = """
# Or keep float32 tensors, and let the products use TF32: the speed-up `tf32`."""
_LARGER_BATCH = """
# Double the batch size while it fits in memory and the samples a second still rise.
# That changes the result, so retune the learning rate."""


def communication(traced: Traced) -> Iterator[Finding]:
    summary = traced.summary
    exposed = summary.parts.get("communication", 0.0)
    saves = min(exposed, summary.slack)
    if traced.reaches(saves, MIN_COMMUNICATION_SHARE):
        what = (
            f"Collectives between GPUs take {traced.each(summary.communication)}, and no compute "
            f"hides {traced.each(exposed).removesuffix(' a step')} of that"
        )
        yield traced.finding("communication", "collectives", exposed, what, _LESS_EXCHANGE, saves)


def precision(traced: Traced) -> Iterator[Finding]:
    summary = traced.summary
    slow = {kind: summary.parts.get(kind, 0.0) for kind in _SPEEDUP_IN_HALF}
    seconds, capability = sum(slow.values()), summary.hardware.get("capability", 0)
    if capability < _TENSOR_CORES or summary.parts.get("half", 0.0) > seconds / 4:
        return  # with autocast on, what remains in float32 has to
    most = sum(time * (1 - 1 / _SPEEDUP_IN_HALF[kind]) for kind, time in slow.items())
    saves = min(most, summary.slack)
    if not traced.reaches(saves, MIN_PRECISION_SHARE):
        return
    # An AMD GPU's capability is on another scale, and float16 is native on all of them.
    is_modern = capability >= _NATIVE_BFLOAT16 and not summary.hardware.get("is_amd")
    is_float32 = slow["float32"] > slow["tf32"]
    what = (
        f"Matrix products and convolutions run in {'float32' if is_float32 else 'TF32'}, "
        f"and take {traced.each(seconds)}"
    )
    fix, dtype = _OR_TF32 * (is_modern and is_float32), "bfloat16" if is_modern else "float16"
    yield traced.finding("precision", "matrix products", seconds, what, fix, saves, precision=dtype)


def batch_size(traced: Traced) -> Iterator[Finding]:
    summary = traced.summary
    unfilled = summary.parts.get("unfilled", 0.0)
    peak, total = summary.peak_memory_bytes, summary.hardware.get("memory_bytes")
    saves = min(unfilled, summary.slack)
    if not traced.reaches(saves, MIN_UNFILLED_SHARE) or (peak and total and 2 * peak > total):
        return
    memory = f", and at most {peak / total:.0%} of its memory is in use" if peak and total else ""
    what = (
        f"Kernels are too small to fill the GPU's {summary.hardware['multiprocessors']} "
        f"multiprocessors{memory}. The empty ones amount to {traced.each(unfilled)}"
    )
    yield traced.finding("batch-size", "the batch size", unfilled, what, _LARGER_BATCH, saves)
