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
from perfnb.records.record import Mean
from perfnb.training.job import Job

_BUCKET_BYTES = 25 * 2**20


class RankLost(PerfnbError):
    """Another rank has stopped. It is shown as one line, since this rank's traceback is no help."""

    exit_status = 1


def backend_for(device_type: str) -> str:
    return "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"


class Ranks:
    """Implements `RankGroup`, and records its time in collectives from the second step on."""

    def __init__(self, group: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.on_epoch: list[Callable[[int], None]] = []
        self.should_stop: Callable[[], bool] = lambda: False
        """If this returns True on any rank, all ranks are interrupted at the same step."""
        self.add_wait: Callable[[str, float], None] = lambda phase, seconds: None
        self._group = group
        self._warm = False

    @contextmanager
    def _collective(self, phase: str | None = None) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except RuntimeError as error:  # gloo raises nothing more specific
            if "gloo" not in str(error).lower() and not isinstance(error, dist.DistError):
                raise
            raise RankLost("Another rank has stopped; its own output says why.") from None
        if phase is not None and self._warm:
            self.add_wait(phase, time.perf_counter() - began)

    def all_gather(self, value: Any) -> list[Any]:
        found = [None] * self.size
        with self._collective():
            dist.all_gather_object(found, value, self._group)
        return found

    def scatter(self, shards: list[Any] | None) -> Any:
        """Send one of rank 0's `shards` to each rank, and return this rank's."""
        own = [None]
        with self._collective("data"):
            dist.scatter_object_list(own, shards, 0, self._group)
        return own[0]

    def align(self, job: Job) -> None:
        """Check that the ranks agree on the model and run length, and copy rank 0's weights."""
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
            ("epochs or steps", (job.epochs, job.options.steps)),
        ):
            found = self.all_gather(own)
            if other := next((rank for rank, v in enumerate(found) if v != found[0]), None):
                raise PerfnbError(f"Ranks 0 and {other} have different {what}; give all the same.")
        with self._collective():
            self._from_rank_0(tensors)

    def begin_epoch(self, epoch: int) -> None:
        for call in self.on_epoch:
            call(epoch)

    def combine(self, parameters: list[Tensor], samples: int, divisor: int) -> int:
        if any(p.grad is not None and p.grad.is_sparse for p in parameters):
            raise PerfnbError("Sparse gradients cannot be shared among ranks; pass sparse=False.")
        if parameters[0].is_cuda:  # keep this rank's own GPU work out of the measured wait
            torch.cuda.current_stream().synchronize()
        counts = torch.tensor(
            [samples, self.should_stop(), *(p.grad is not None for p in parameters)]
        )
        with self._collective("backward"):
            dist.all_reduce(counts, group=self._group)
        total, stop, *used = counts.tolist()
        if stop:
            raise KeyboardInterrupt
        gradients = []
        # A gradient that no rank has stays None, so the optimizer skips it as in one process.
        for parameter in (p for p, count in zip(parameters, used, strict=True) if count and total):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)

        def add_up(flat: Tensor) -> None:
            flat.mul_(divisor / total)
            with self._collective("backward"):
                dist.all_reduce(flat, group=self._group)

        _in_buckets(gradients, add_up)
        self._warm = True
        return int(total)

    def align_buffers(self, model: nn.Module) -> None:
        with self._collective("other"):
            self._from_rank_0(model.buffers())

    def _from_rank_0(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast in place, skipping sparse and expanded tensors, which cannot be written."""
        dense = (t for t in tensors if t.layout == torch.strided and 0 not in t.squeeze().stride())
        _in_buckets(dense, lambda flat: dist.broadcast(flat, 0, self._group))

    def mean(self, own: float | None, phase: str) -> float | None:
        sums = [own * own.samples, own.samples] if isinstance(own, Mean) else [0, 0]
        totals = torch.tensor(sums, dtype=torch.float64)
        with self._collective(phase):
            dist.all_reduce(totals, group=self._group)
        return float(totals[0] / totals[1]) if totals[1] else None


def _in_buckets(tensors: Iterable[Tensor], change: Callable[[Tensor], Any]) -> None:
    """Apply `change` in place to the tensors, flattened into buckets of one dtype and device."""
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
