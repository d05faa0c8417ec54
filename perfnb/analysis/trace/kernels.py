"""What a GPU's busy time went on. A trace tells a kernel's job and precision only by its name."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from perfnb.analysis.trace.idle import UPLOAD
from perfnb.analysis.trace.intervals import Intervals
from perfnb.records.imports.kineto import Events, Kind, Trace
from perfnb.records.masking.text import mask_label

MAX_KERNELS = 30
COLLECTIVE = r"(?i)^(void )?(\w+::)*([nr]ccl|msccl|oneccl)"
_PRODUCT = (
    r"(?i)gemm|gemv|scudnn|cudnn_\w*\d+x\d+|[sh](884|1688|16816)|xmma|nvjet|^Cijk_|fmha|flash"
    r"|convolve|[wd]grad|fprop|winograd|miopen\w*conv"
)
_HALF = (
    r"(?i)fp?16|half|bfloat|hgemm|hcudnn|(?<![a-z])(h884|h1688|i8)|e[45]m[32]|fp8|int8"
    r"|nvjet_(sm\d+_)?[htq]|flash|^Cijk_\w+?_(H|B)[HBS]"
)
_TF32 = r"(?i)tf32|tfloat32|s1688|tensorop|nvjet_(sm\d+_)?s"
_FLOAT32 = (
    r"sgemm|scudnn|cgemm|f32f32_f32f32|<float|<\w+, float|<\w+, \w+, float|_f32_|fp32"
    r"|^Cijk_\w+?_S_?B_"
)


def busy_parts(trace: Trace, work: Events, window: Intervals, sms: int | None) -> dict[str, float]:
    """`TraceSummary.parts` for the events of one GPU, which has `sms` multiprocessors."""
    is_collective = trace.named(work, COLLECTIVE)
    kernels = work[(work["kind"] == Kind.KERNEL) & ~is_collective]
    computing = window & Intervals.of(kernels)
    exchanging = (window & Intervals.of(work[is_collective])) - computing
    uploading = (window & Intervals.of(uploads(trace, work))) - computing - exchanging

    seconds = window.within(kernels["start"], kernels["end"])
    # Kernels on several streams overlap, and must not count for more than the time that passed.
    seconds *= computing.seconds / (seconds.sum() or 1)
    filled = np.ones(len(kernels))
    if sms:
        filled = np.where(kernels["size"] > 0, np.minimum(1, kernels["size"] / sms), 1)
    parts = {
        "communication": exchanging.seconds,
        "upload": uploading.seconds,
        "unfilled": float((seconds * (1 - filled)).sum()),
    }
    unclaimed = trace.named(kernels, _PRODUCT)
    for precision, names in (("half", _HALF), ("tf32", _TF32), ("float32", _FLOAT32)):
        mine = unclaimed & trace.named(kernels, names)
        parts[precision] = float((seconds * filled)[mine].sum())
        unclaimed &= ~mine
    return parts


def uploads(trace: Trace, work: Events) -> Events:
    return work[(work["kind"] == Kind.COPY) & trace.named(work, UPLOAD)]


def longest(trace: Trace, work: Events, window: Intervals, gpus: int) -> list[dict[str, Any]]:
    """Rows of GPU_KERNEL_COLUMNS. The share is of the window."""
    seconds = window.within(work["start"], work["end"])
    totals = np.bincount(work["name"], seconds) / gpus
    counts = np.bincount(work["name"], seconds > 0) / gpus
    return [
        {
            "name": _short_name(trace.names[code]),
            "count": float(counts[code]),
            "seconds": float(totals[code]),
            "share": float(totals[code]) / window.seconds,
        }
        for code in np.argsort(-totals, kind="stable")[:MAX_KERNELS]
        if totals[code] > 0
    ]


def _short_name(name: str) -> str:
    """Without the return type, the commonest namespaces and the list of arguments."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name[:2000])
    name = re.sub(r"(?<=[\w>])\([^()]*\)$", "", name)
    return shown(mask_label(name))


def shown(name: str, width: int = 160) -> str:
    """A masked name as one line, without the control characters that a terminal would obey."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return name if len(name) <= width else name[: width - 1] + "…"
