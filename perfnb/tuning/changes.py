"""What `tune` can try next, given what it has kept and where a step's time now goes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from perfnb.data.auto_prefetch import is_safe_on_a_thread
from perfnb.data.images.loader import Images
from perfnb.data.prefetch import Prefetcher
from perfnb.fusion.planning import could_gain
from perfnb.memory import heap
from perfnb.recording.cores import available_cores
from perfnb.training.inputs import why_no_workers
from perfnb.training.speedups import why_not_fused
from perfnb.tuning.trial import Measure
from perfnb.tuning.workbench import Options, Workbench

SAME, ROUNDING, COARSE = 1e-5, 1e-3, 5e-2
"""How far a candidate's losses may be from those without it, as a share of the largest."""
_NEGLIGIBLE = 0.03
_MOST_WAITING_WORKERS = 16
_LONG_STEP = 0.1
_ON_A_THREAD = "runs your loading code on a thread, so it must share no state with the step"


@dataclass(frozen=True)
class Change:
    name: str
    options: dict[str, Any]
    tolerance: float = SAME
    caveat: str = ""


Proposal = list[Change] | str
"""The changes to try, or why there are none."""


def _cores() -> int:
    usable = available_cores()
    return min(usable, psutil.cpu_count(logical=False) or usable)


def _workers(count: int) -> Change:
    return Change(f"workers={count}", {"workers": count})


class Changes:
    """`held` are the keywords that the user has set; `asked` those to be tried on request."""

    def __init__(self, bench: Workbench, held: Collection[str], asked: Collection[str]) -> None:
        self._bench, self._job = bench, bench.job
        self._held, self._asked = held, asked
        self._rounding = ROUNDING if self._job.device.type == "cpu" else 10 * ROUNDING  # TF32

    def propose(self, options: Options, now: Measure) -> dict[str, Proposal]:
        """By topic, with what the findings point at first."""
        topics: list[tuple[str, str, str, Callable[[Options, Measure], Proposal]]] = [
            ("prefetch", "prefetch", "input", self._prefetch),
            ("workers", "workers", "input", self._more_workers),
            ("heap retention", "cache", "page-faults", self._heap),
            ("channels-last", "channels_last", "", self._channels_last),
            ("fused optimizer", "fused", "", self._fused),
            ("kernels", "kernels", "", self._kernels),
            ("threads", "threads", "threads", self._threads),
            ("gc.freeze", "freeze_gc", "gc", self._freeze),
        ]
        if now.shares["data"] > 0.5:  # one thread can hide no more loading than the step takes
            topics[:2] = topics[1::-1]
        found = [(finding.kind, finding.share) for finding in self._bench.findings]
        topics.sort(key=lambda topic: -sum(share for kind, share in found if kind == topic[2]))
        proposals = {
            topic: f"you set {keyword}" if keyword in self._held else propose(options, now)
            for topic, keyword, _, propose in topics
        }
        return {**proposals, **self._on_request(), "fewer": self._fewer_workers(options, now)}

    def _little_input(self, now: Measure) -> str | None:
        share = now.shares["data"]
        return f"waiting for data is {share:.1%} of a step" if share < _NEGLIGIBLE else None

    def _prefetch(self, options: Options, now: Measure) -> Proposal:
        source = self._job.inputs.train
        if isinstance(source, Images) and options.get("workers", source.workers):
            return "the images are loaded ahead by stages of their own"
        if isinstance(source, Prefetcher):
            return "the data has its own prefetch stage"
        if why := self._little_input(now):
            return why
        if self._bench.loading_calls_a_model:
            return "loading calls the model, so batches loaded ahead would see older weights"
        depth = 8 if options["prefetch"] else 2
        caveat = "" if is_safe_on_a_thread(source) else _ON_A_THREAD
        return [Change(f"prefetch={depth}", {"prefetch": depth}, caveat=caveat)]

    def _more_workers(self, options: Options, now: Measure) -> Proposal:
        loader = self._job.inputs.train
        if why := why_no_workers(loader):
            return why
        if why := self._little_input(now):
            return why
        if self._bench.loading_calls_a_model:
            return "loading calls the model, and a worker would keep its old weights"
        causes = {finding.cause for finding in self._bench.findings if finding.kind == "input"}
        # Workers that mostly wait need no core of their own.
        most = _cores() if causes & {"python", "native"} else max(_cores(), _MOST_WAITING_WORKERS)
        most = min(most, self._bench.epoch_steps or most)
        current = options.get("workers", getattr(loader, "num_workers", 0))
        needed = now.shares["data"] / max(1 - now.shares["data"], 1e-3)
        first = min(8, 2 ** math.ceil(math.log2(max(2, needed))))
        count = min(most, 2 * current or first)
        return [_workers(count)] if count > current else f"there are {current} already"

    def _fewer_workers(self, options: Options, now: Measure) -> list[Change]:
        """Each epoch pays for starting them. This comes last, as a faster step needs more."""
        loader = self._job.inputs.train
        current = options.get("workers", getattr(loader, "num_workers", 0))
        if "workers" in self._held or why_no_workers(loader) or self._little_input(now):
            return []
        if "workers" in options:
            return [_workers(current // 2)] if current > 1 else []
        return [_workers(count) for count in sorted({0, current // 2}) if count < current]

    def _heap(self, options: Options, now: Measure) -> Proposal:
        if not heap.possible():
            return "this system's C library is not glibc"
        if self._job.device.type != "cpu":
            return "the activations are on the GPU"
        return [Change("heap retention", {"cache": True})]

    def _channels_last(self, options: Options, now: Measure) -> Proposal:
        tensors = (*self._job.model.parameters(), *self._job.model.buffers())
        ranks = {tensor.ndim for tensor in tensors if not nn.parameter.is_lazy(tensor)}
        if 5 in ranks or 4 not in ranks:
            return "the model has 3-D convolutions" if 5 in ranks else "there is no 2-D convolution"
        return [Change("channels-last", {"channels_last": True}, self._rounding)]

    def _kernels(self, options: Options, now: Measure) -> Proposal:
        crops = any(batches.inputs.ndim == 4 for batches in self._job.inputs.arrays)
        if not (could_gain(self._job.model) or crops):
            return "the model has nothing that they replace"
        if options.get("compile"):
            return "torch.compile brings its own"
        # They choose the layout of each stretch of convolutions themselves.
        undo = {} if "channels_last" in self._held else {"channels_last": False}
        # On a long step this trial is the test, and "auto" would spend seconds on one for each op.
        mode = True if now.step > _LONG_STEP else "auto"
        return [Change("kernels", {"kernels": mode, **undo}, self._rounding)]

    def _fused(self, options: Options, now: Measure) -> Proposal:
        optimizer = self._job.optimizer
        if all(group.get("fused") for group in optimizer.param_groups):
            return "it is fused already"
        if (share := now.shares["optimizer"]) < _NEGLIGIBLE:
            return f"the optimizer is {share:.1%} of a step"
        change = Change("fused optimizer", {"fused": True}, self._rounding)
        return why_not_fused(optimizer) or [change]

    def _threads(self, options: Options, now: Measure) -> Proposal:
        if self._job.device.type != "cpu" and self._little_input(now):
            return "the work is on the GPU"
        cores, current = _cores(), options.get("threads", torch.get_num_threads())
        counts = [min(cores, current // 2), min(cores, 2 * current)]
        if now.step < 0.005:  # a step this short is mostly ops too small to share out
            counts.insert(0, 1)
        changes = [
            Change(f"threads={count}", {"threads": count}, self._rounding)
            for count in dict.fromkeys(counts)
            if count not in (0, current, torch.get_num_threads())
        ]
        return changes or "there is only one core"

    def _freeze(self, options: Options, now: Measure) -> Proposal:
        if not any(finding.kind == "gc" for finding in self._bench.findings):
            return "the garbage collector took no notable time"
        return [Change("gc.freeze", {"freeze_gc": True})]

    def _on_request(self) -> dict[str, Proposal]:
        found: dict[str, Proposal] = {
            "bfloat16": "it changes the numbers; precision='bfloat16' tries it",
            "torch.compile": "it costs start-up time; compile=True tries it",
        }
        if "precision" in self._asked:
            change = Change("bfloat16", {"precision": "bfloat16"}, COARSE, "changes the numbers")
            found["bfloat16"] = [change]
        if "compile" in self._asked:
            caveat = "costs start-up time, and draws other dropout masks"
            change = Change("torch.compile", {"compile": True, "kernels": False}, COARSE, caveat)
            found["torch.compile"] = [change]
        return found
