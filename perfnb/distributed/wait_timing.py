"""Times how long a user's own distributed loop waits for its other ranks."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from perfnb.data.trees import leaves
from perfnb.probes.patches import never_compiled, not_compiled, patched
from perfnb.recording.recorder import Recorder
from perfnb.recording.roles import Role, module_role

module_role(__name__, Role.PROFILER)


class WaitTimer:
    """Times collectives from the second step to the last. CPU only, as CUDA calls do not block."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._thread = recorder, get_ident()
        self._in_step: defaultdict[str, float] = defaultdict(float)
        self._warm = self._inside = self._in_backward = False

    @contextmanager
    def timed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_post_hook(self._stepped))
            stack.enter_context(patched(dist.Work, "wait", self._timing))
            for name in ("_sync_buffers", "_match_all_reduce_for_bwd_pass"):
                stack.enter_context(patched(DistributedDataParallel, name, self._timing))
            stack.enter_context(patched(DistributedDataParallel, "_post_forward", self._marking))
            yield

    @never_compiled
    def _stepped(self, *_: Any) -> None:
        record = self._recorder.record
        if self._warm and record.environment["device"] == "cpu":
            for phase, seconds in self._in_step.items():
                self._recorder.add_wait(phase, seconds)
        self._in_step.clear()
        self._warm = True

    def _timing(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        @not_compiled
        def waiting(*args: Any, **kwargs: Any) -> Any:
            if self._inside or get_ident() != self._thread:
                return inner(*args, **kwargs)
            self._inside, began = True, time.perf_counter()
            try:
                return inner(*args, **kwargs)
            finally:
                self._inside = False
                self._in_step[self._recorder.timeline.phase] += time.perf_counter() - began

        return waiting

    def _marking(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        @not_compiled
        def post_forward(model: DistributedDataParallel, output: Any) -> Any:
            output = inner(model, output)
            self._in_backward = False
            if model.require_backward_grad_sync:
                for leaf in leaves(output):
                    if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                        leaf.register_hook(self._backward_begins)
            return output

        return post_forward

    @never_compiled
    def _backward_begins(self, gradient: Tensor) -> None:
        """DDP waits in a callback that it queues with its last gradient. Callbacks run in order, so
        one queued now runs before it, and one queued by that runs after it."""
        if self._in_backward:
            return
        self._in_backward = True
        queue = torch.autograd.Variable._execution_engine.queue_callback

        def before() -> None:
            began = time.perf_counter()

            def after() -> None:
                self._in_backward = False
                self._in_step["backward"] += time.perf_counter() - began

            queue(after)

        queue(before)
