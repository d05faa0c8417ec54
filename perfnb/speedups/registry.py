"""Every speed-up, and what is done with several at once: apply them, or write their code."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from perfnb.analysis.findings import pasting
from perfnb.options import as_keywords
from perfnb.records.diagnosis import Finding
from perfnb.speedups.base import Speedup
from perfnb.speedups.batched_fetch import BatchedFetch
from perfnb.speedups.cache import Cache
from perfnb.speedups.channels_last import ChannelsLast
from perfnb.speedups.compile import Compile
from perfnb.speedups.cudnn_benchmark import CudnnBenchmark
from perfnb.speedups.freeze_gc import FreezeGc
from perfnb.speedups.fused import Fused
from perfnb.speedups.kernels import Kernels
from perfnb.speedups.persistent_workers import PersistentWorkers
from perfnb.speedups.pin_memory import PinMemory
from perfnb.speedups.precision import Precision
from perfnb.speedups.prefetch import Prefetch
from perfnb.speedups.target import Target
from perfnb.speedups.tf32 import Tf32
from perfnb.speedups.threads import Threads
from perfnb.speedups.workers import Workers

SPEEDUPS: dict[str, Speedup] = {
    speedup.name: speedup
    for speedup in (
        BatchedFetch(),
        Workers(),
        PinMemory(),
        PersistentWorkers(),
        Prefetch(),
        Cache(),
        ChannelsLast(),
        Fused(),
        Kernels(),
        Threads(),
        FreezeGc(),
        CudnnBenchmark(),
        Tf32(),
        Precision(),
        Compile(),
    )
}
"""By keyword, in the order in which they are applied and their code is pasted."""

_IMPORTS = ("contextlib", "gc", "perfnb", "torch")


def _in_order(chosen: Mapping[str, Any]) -> list[tuple[Speedup, Any]]:
    return [(speedup, chosen[name]) for name, speedup in SPEEDUPS.items() if name in chosen]


@contextmanager
def applied(target: Target, chosen: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for speedup, value in _in_order(chosen):
            stack.enter_context(speedup.apply(target, value))
        yield


def code(target: Target, chosen: Mapping[str, Any]) -> str:
    """Code to paste above the user's own loop, with its imports."""
    parts = [_caveat(s, target) + _snippet(s, target, value) for s, value in _in_order(chosen)]
    text = "\n".join(parts) or "# Nothing to change."
    statements = re.sub("#.*", "", text)
    for role in _unnamed(text, target):
        text = f"# `{role}` stands for your {role}.\n{text}"
    imports = "".join(f"import {name}\n" for name in _IMPORTS if f"{name}." in statements)
    return imports + "\n" * bool(imports) + text + "\n"


def _snippet(speedup: Speedup, target: Target, value: Any) -> str:
    text = speedup.snippet(target, value).strip()
    # Beside the user's own loop, the usual name may be undefined, or another object's.
    for role in _unnamed(text, target) if target.own_loop else ():
        text = pasting.for_unnamed(text, role, role)
    return text


def _unnamed(text: str, target: Target) -> list[str]:
    """The roles whose usual names the code uses for want of the user's."""
    statements = re.sub("#.*", "", text)
    used = (
        r for r in ("model", "optimizer", "loader") if re.search(rf"(?<![\w.]){r}\b", statements)
    )
    return [role for role in used if not target.names(role)]


def _caveat(speedup: Speedup, target: Target) -> str:
    caveat = speedup.caveat(target)
    lines = textwrap.wrap(f"This {caveat}.", 95) if caveat else []
    return "".join(f"# {line}\n" for line in lines)


def with_fix(finding: Finding, target: Target, in_train: bool) -> Finding:
    """Put the code for a finding's speed-ups ahead of its fix, and fill in the user's names."""
    text, chosen = "", finding.speedups
    if chosen and in_train:
        caveats = "".join(_caveat(speedup, target) for speedup, _ in _in_order(chosen))
        text = f"{caveats}YOUR_CALL({as_keywords(chosen)})\n"
    elif chosen:
        text = code(replace(target, own_loop=True), chosen)
    call = target.recorder.record.config.get("call") if target.recorder else None
    return replace(finding, fix=pasting.with_names(text + finding.fix, target.names, call).strip())
