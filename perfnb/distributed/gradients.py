"""Averages gradients over all ranks' samples, with DistributedDataParallel (DDP).

DDP wraps a module that holds the trained parameters and passes the loss through, and not the user's
model. So a `step` function still gets the model itself, and may call any of its methods.

DDP averages over ranks. Each rank therefore weights its loss by its samples, and the numbers of
samples travel with the gradients, as the gradient of one more parameter. A rank with no batch sends
a loss of zero. DDP's `Join` would skip its optimizer, whose momentum would then differ for good.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from perfnb.probes.autograd_graph import nodes


class _Carrier(nn.Module):
    def __init__(self, trained: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self.message = nn.Parameter(torch.zeros(3, dtype=torch.float32, device=device))
        for number, tensor in enumerate(trained):
            # An optimizer may also hold plain tensors, which `register_parameter` refuses.
            self._parameters[str(number)] = tensor  # type: ignore[assignment]

    def forward(self, loss: Tensor, message: Tensor) -> Tensor:
        return loss + (self.message * message).sum()


class SharedGradients:
    """Each rank calls `backward` for every batch that it has in a step, and then `finish`."""

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        group: Any,
        should_stop: Callable[[], bool],
    ) -> None:
        self.waited = 0.0
        """The seconds that the last step waited, after this rank's own backward pass."""
        self._own_end, self._should_stop = 0.0, should_stop
        self._received: list[int] | None = None
        self._optimizer, self._group, self._size = optimizer, group, dist.get_world_size(group)
        trained = [p for p in self._stepped() if p.requires_grad and p.device.type == device.type]
        self._in_ddp = set(trained)
        self._carrier = _Carrier(trained, device)
        self._carrier.message.register_hook(self._backward_begins)
        self._ddp = DistributedDataParallel(
            self._carrier, process_group=group, find_unused_parameters=True, init_sync=False
        )
        self._unit = self._samples = 0
        self._can_overlap: bool | None = None

    def close(self) -> None:
        """Take DDP's hooks off the user's parameters."""
        self._ddp._remove_autograd_hooks()

    def backward(self, loss: Tensor, samples: int, usual: int, is_last: bool) -> None:
        """Add a batch's gradients. Those of a step's last batch are sent while they are computed.

        `usual` is how many samples this rank expects in a step.
        """
        self._agree_on_unit(usual)
        if self._can_overlap is None:
            # Reentrant checkpointing hides parameters from DDP, which would send them too early.
            kinds = (type(node).__name__ for node in nodes([loss.grad_fn]))
            self._can_overlap = not any("Checkpoint" in kind for kind in kinds)
        self._samples += samples
        weighted = loss if samples == self._unit else loss * (samples / self._unit)
        if is_last and self._can_overlap and loss.requires_grad:
            self._send(weighted)
        else:
            weighted.backward()  # past DDP, which like `no_sync` only notes what was used

    def finish(self) -> tuple[int, bool]:
        """Complete the average. Return all ranks' samples, and whether any rank asked to stop."""
        if self._received is None:  # this rank had too few batches, or could not overlap
            self._agree_on_unit(0)
            self._send(self._carrier.message.new_zeros(()))
        assert self._received is not None
        (total, stops, strays), self._received, self._samples = self._received, None, 0
        if strays:
            began = time.perf_counter()
            self._average_outside_ddp()
            self.waited += time.perf_counter() - began
        if total and total != self._unit * self._size:
            for parameter in self._stepped():
                if parameter.grad is not None:
                    parameter.grad.mul_(self._unit * self._size / total)
        return total, bool(stops)

    def _stepped(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        return list(dict.fromkeys(p for group in groups for p in group["params"]))

    def _outside_ddp(self) -> list[Tensor]:
        """Return the parameters that were frozen at the start, or are on another device."""
        return [p for p in self._stepped() if p not in self._in_ddp]

    def _agree_on_unit(self, usual: int) -> None:
        """Agree on the samples that have weight 1, so that most steps need no rescaling."""
        if not self._unit:
            most = torch.tensor(max(usual, 1), device="cpu")
            dist.all_reduce(most, dist.ReduceOp.MAX, self._group)
            self._unit = int(most)

    def _send(self, loss: Tensor) -> None:
        strays = any(p.requires_grad or p.grad is not None for p in self._outside_ddp())
        message = torch.tensor(
            [self._samples, self._should_stop(), strays], dtype=torch.float32, device="cpu"
        )
        carried = self._carrier.message
        self._ddp(loss, message.to(carried.device, non_blocking=True)).backward()
        assert carried.grad is not None
        self._received = [round(mean * self._size) for mean in carried.grad.tolist()]
        carried.grad, self.waited = None, time.perf_counter() - self._own_end

    def _backward_begins(self, _: Tensor) -> None:
        # DDP waits in a callback that it queues with its last gradient, so this one runs before.
        torch.autograd.Variable._execution_engine.queue_callback(self._backward_ends)

    def _backward_ends(self) -> None:
        if self._carrier.message.is_cuda:  # keep this rank's own GPU work out of the wait
            torch.cuda.current_stream(self._carrier.message.device).synchronize()
        self._own_end = time.perf_counter()

    def _average_outside_ddp(self) -> None:
        parameters = self._outside_ddp()
        counts = torch.tensor([int(p.grad is not None) for p in parameters], device="cpu")
        dist.all_reduce(counts, group=self._group)
        for parameter, count in zip(parameters, counts.tolist(), strict=True):
            if count:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                mean = (own / self._size).contiguous()
                dist.all_reduce(mean, group=self._group)
                parameter.grad = own.copy_(mean)  # in the parameter's own layout
