"""What the ranks of `train` exchange over their process group."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from perfnb.distributed.gradients import SharedGradients
from perfnb.errors import PerfnbError
from perfnb.records.record import Mean
from perfnb.training.job import Job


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
        self._gradients: SharedGradients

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
        stepped = dict.fromkeys(p for group in job.optimizer.param_groups for p in group["params"])
        embeddings = (
            m for m in job.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        )
        tensors = list(dict.fromkeys((*job.model.parameters(), *stepped, *job.model.buffers())))
        if any(map(nn.parameter.is_lazy, tensors)):
            raise PerfnbError("The model has lazy modules; call it on one batch before training.")
        if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in job.model.modules()):
            raise PerfnbError(
                "The model has DistributedDataParallel inside it; pass it without, since train "
                "shares the gradients itself."
            )
        if any(m.sparse and m.weight in stepped for m in embeddings if m.weight.requires_grad):
            raise PerfnbError("Sparse gradients cannot be shared among ranks; pass sparse=False.")
        for what, own in (
            ("models", [(tuple(t.shape), t.dtype) for t in tensors]),
            ("epochs or steps", (job.epochs, job.options.steps)),
        ):
            found = self.all_gather(own)
            if other := next((rank for rank, v in enumerate(found) if v != found[0]), None):
                raise PerfnbError(f"Ranks 0 and {other} have different {what}; give all the same.")
        with self._collective():
            self._from_rank_0(tensors)

    @contextmanager
    def sharing_gradients(self, optimizer: Optimizer, device: torch.device) -> Iterator[None]:
        self._gradients = SharedGradients(optimizer, device, self._group, self.should_stop)
        try:
            yield
        finally:
            self._gradients.close()
            del self._gradients  # DDP's buckets are as large as the model

    def begin_epoch(self, epoch: int) -> None:
        for call in self.on_epoch:
            call(epoch)

    def backward(self, loss: Tensor, samples: int, usual: int, is_last: bool) -> None:
        with self._collective():
            self._gradients.backward(loss, samples, usual, is_last)

    def combine(self) -> int:
        with self._collective():
            total, stop = self._gradients.finish()
        if stop:
            raise KeyboardInterrupt
        if self._warm:
            self.add_wait("backward", self._gradients.waited)
        self._warm = True
        return total

    def align_buffers(self, model: nn.Module) -> None:
        with self._collective("other"):
            self._from_rank_0(model.buffers())

    def _from_rank_0(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast in place, skipping sparse and expanded tensors, which cannot be written."""
        dense = (t for t in tensors if t.layout == torch.strided and 0 not in t.squeeze().stride())
        for tensor in dense:
            copy = tensor.detach().contiguous()
            dist.broadcast(copy, 0, self._group)
            tensor.detach().copy_(copy)

    def mean(self, own: float | None, phase: str) -> float | None:
        sums = [own * own.samples, own.samples] if isinstance(own, Mean) else [0, 0]
        totals = torch.tensor(sums, dtype=torch.float64)
        with self._collective(phase):
            dist.all_reduce(totals, group=self._group)
        return float(totals[0] / totals[1]) if totals[1] else None
