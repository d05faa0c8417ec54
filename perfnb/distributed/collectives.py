"""Data-parallel training over a process group.

This is not DistributedDataParallel, which averages over ranks where a short batch needs the mean
over samples, and whose `Join` skips the optimizer on a rank that has run out of batches, so that
its momentum differs from the next epoch on.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from perfnb.errors import PerfnbError
from perfnb.records.record import Mean, Record
from perfnb.training.job import Job

_BUCKET_BYTES = 25 * 2**20


class RankLost(PerfnbError):
    """No mistake of the user's, but a traceback from the rank that noticed would tell nothing."""

    exit_status = 1


def backend_for(device_type: str) -> str:
    return "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"


class Ranks:
    """A `RankGroup`. The time that it takes is noted in the record, from the second step on."""

    def __init__(self, group: Any, record: Record) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.on_epoch: list[Callable[[int], None]] = []
        self.should_stop: Callable[[], bool] = lambda: False
        """If it says so on any rank, all are interrupted at the same step."""
        self._group, self._waits = group, record.waits
        self._warm = False
        record.waits["backward"] = 0.0

    @contextmanager
    def _together(self, phase: str | None = None) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except RuntimeError as error:  # which is all that gloo raises
            if "gloo" not in str(error).lower() and not isinstance(error, dist.DistError):
                raise
            raise RankLost("Another rank has stopped; its own output says why.") from None
        if phase is not None and self._warm:
            self._waits[phase] = self._waits.get(phase, 0.0) + time.perf_counter() - began

    def everyones(self, value: Any) -> list[Any]:
        found = [None] * self.size
        with self._together():
            dist.all_gather_object(found, value, self._group)
        return found

    def dealt(self, hands: list[Any] | None) -> Any:
        """Rank 0 gives a value for each rank, and each gets its own."""
        own = [None]
        with self._together("data"):
            dist.scatter_object_list(own, hands, 0, self._group)
        return own[0]

    def align(self, job: Job) -> None:
        """Start from rank 0's weights."""
        stepped = (p for group in job.optimizer.param_groups for p in group["params"])
        tensors = list(dict.fromkeys((*job.model.parameters(), *stepped, *job.model.buffers())))
        if any(map(nn.parameter.is_lazy, tensors)):
            raise PerfnbError("The model has lazy modules; call it on one batch before training.")
        if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in job.model.modules()):
            raise PerfnbError(
                "The model has DistributedDataParallel inside it; pass it without, since train "
                "shares the gradients itself."
            )
        for what, own in (
            ("models", [(tuple(t.shape), t.dtype) for t in tensors]),
            ("epochs or steps", (job.epochs, job.settings.steps)),
        ):
            found = self.everyones(own)
            if other := next((rank for rank, v in enumerate(found) if v != found[0]), None):
                raise PerfnbError(f"Ranks 0 and {other} have different {what}; give all the same.")
        with self._together():
            self._from_rank_0(tensors)

    def begin_epoch(self, epoch: int) -> None:
        for call in self.on_epoch:
            call(epoch)

    def combine(self, parameters: list[Tensor], samples: int, divisor: int) -> int:
        if any(p.grad is not None and p.grad.is_sparse for p in parameters):
            raise PerfnbError("Sparse gradients cannot be shared among ranks; pass sparse=False.")
        if parameters[0].is_cuda:  # or the wait would be for this rank's own device
            torch.cuda.current_stream().synchronize()
        counts = torch.tensor(
            [samples, self.should_stop(), *(p.grad is not None for p in parameters)]
        )
        with self._together("backward"):
            dist.all_reduce(counts, group=self._group)
        total, stop, *used = counts.tolist()
        if stop:
            raise KeyboardInterrupt
        gradients = []
        # One that no rank has used stays None, so that the optimizer skips it as it would alone.
        for parameter in (p for p, count in zip(parameters, used, strict=True) if count and total):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)

        def add_up(flat: Tensor) -> None:
            flat.mul_(divisor / total)
            with self._together("backward"):
                dist.all_reduce(flat, group=self._group)

        _in_buckets(gradients, add_up)
        self._warm = True
        return int(total)

    def align_buffers(self, model: nn.Module) -> None:
        with self._together("other"):
            self._from_rank_0(model.buffers())

    def _from_rank_0(self, tensors: Iterable[Tensor]) -> None:
        """But for sparse and expanded ones, which cannot be written in place."""
        dense = (t for t in tensors if t.layout == torch.strided and 0 not in t.squeeze().stride())
        _in_buckets(dense, lambda flat: dist.broadcast(flat, 0, self._group))

    def mean(self, own: float | None, phase: str) -> float | None:
        sums = [own * own.samples, own.samples] if isinstance(own, Mean) else [0, 0]
        totals = torch.tensor(sums, dtype=torch.float64)
        with self._together(phase):
            dist.all_reduce(totals, group=self._group)
        return float(totals[0] / totals[1]) if totals[1] else None


def _in_buckets(tensors: Iterable[Tensor], change: Callable[[Tensor], Any]) -> None:
    """Change the tensors in place, a few at a time through one flat copy."""
    buckets: dict[Any, list[list[Tensor]]] = {}
    room: dict[Any, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if room.get(kind, 0) <= 0:
            buckets.setdefault(kind, []).append([])
            room[kind] = _BUCKET_BYTES
        buckets[kind][-1].append(tensor.detach())
        room[kind] -= tensor.nbytes
    for bucket in (bucket for some in buckets.values() for bucket in some):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        change(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
