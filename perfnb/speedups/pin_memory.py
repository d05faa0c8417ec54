"""Send batches to the GPU from pinned memory, so that the host does not wait for queued work."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import get_ident
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from perfnb.data.datasets import changed_copy, collate_into_cache
from perfnb.probes.patches import never_compiled
from perfnb.speedups.base import Effect, Profile
from perfnb.speedups.gpu import CudaSpeedup
from perfnb.speedups.target import Target

_MOST_BYTES = 2**28
"""torch keeps pinned memory for good, so a whole data set must not pass through it."""
_CODE = """
{loader}.pin_memory = True  # or give pin_memory to DataLoader
{loader}._iterator = None  # ends any persistent workers
"""


class PinMemory(CudaSpeedup):
    name, title, effect, finding = "pin_memory", "pinned memory", Effect.EXACT, "transfer"

    def candidates(self, target: Target, profile: Profile) -> list[Any] | str:
        return self.why_not_on(target.device) or [True]

    def apply(self, target: Target, value: Any) -> AbstractContextManager[None]:
        """With "auto", `train` pins for its own copies, and the user's loop is left alone."""
        if value == "auto":
            return target.setting("pinned", True)
        return super().apply(target, value)

    @contextmanager
    def switched_on(self, target: Target) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(target.setting("pinned", True))
            if torch.cuda.is_available() and (target.own_loop or target.device.type == "cuda"):
                stack.enter_context(target.adapting_loaders(self.name, _pinning))
                if target.own_loop:
                    stack.enter_context(_rerouted("to", _destination_of_to))
                    stack.enter_context(_rerouted("cuda", _destination_of_cuda))
            yield

    def snippet(self, target: Target, value: Any) -> str:
        has_loader = not target.loaders or isinstance(target.loaders[0], DataLoader)
        return (
            f"{target.for_each('loader', _CODE) if has_loader else ''}\n"
            "# In the loop, move each tensor with .to(device, non_blocking=True), and do not\n"
            "# write to the CPU's copy afterwards."
        )


def _pinning(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Have torch's own thread pin the workers' batches, where that cannot fail.

    It raises on a GPU tensor, which a forked worker cannot make, and on a sparse or expanded one,
    which the default collate does not. Persistent workers would restart, with other random draws.
    """
    context = loader.multiprocessing_context or multiprocessing
    start = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    stacks = loader._auto_collation and loader.collate_fn in (default_collate, collate_into_cache)
    fits = loader.num_workers and stacks and start == "fork" and not loader.persistent_workers
    return changed_copy(loader, pin_memory=True) if fits else loader


_Destination = tuple[torch.device, torch.dtype | None] | None
"""The GPU and dtype of a blocking copy, or None for any other call."""


def _destination_of_to(*args: Any, **kwargs: Any) -> _Destination:
    if not kwargs.keys() <= {"device", "dtype", "non_blocking"}:
        return None
    try:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    except (TypeError, RuntimeError):  # `to` itself will accept it, or say what is wrong
        return None
    return (device, dtype) if device and device.type == "cuda" and not non_blocking else None


def _destination_of_cuda(*args: Any, **kwargs: Any) -> _Destination:
    if len(args) + len(kwargs) > 1 or not kwargs.keys() <= {"device"}:
        return None
    device = args[0] if args else kwargs.get("device")
    if device is None or type(device) is int:
        device = "cuda" if device is None else f"cuda:{device}"
    return _destination_of_to(device=device)


class _Rerouted:
    """Stands in for a method of `Tensor`, but only on ordinary CPU tensors.

    `Tensor.to` itself stays torch's function. Lazy parameters and other subclasses compare it by
    identity in `__torch_function__`, and would break if it were replaced.
    """

    def __init__(self, name: str, destination: Callable[..., _Destination]) -> None:
        own = self._own = getattr(Tensor, name)
        self.thread: int | None = get_ident()

        @never_compiled
        def move(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            found = destination(*args, **kwargs) if _is_plain(tensor) else None
            if found is None or not _would_wait(found[0]):
                return own(tensor, *args, **kwargs)
            # The user may write to their tensor as soon as this returns, so the GPU reads a private
            # copy. torch's allocator keeps that memory out of use until the transfer has ended.
            private = torch.empty_like(tensor, dtype=found[1], pin_memory=True).copy_(tensor)
            return Tensor.to(private, found[0], non_blocking=True)

        move.__name__ = name  # torch.compile takes a bound method of this name for torch's own
        self._move = move

    @never_compiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if type(tensor) is Tensor and get_ident() == self.thread:
            return MethodType(self._move, tensor)
        return self._own.__get__(tensor, owner)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
        and not torch._C._len_torch_dispatch_stack()  # as when a compiler traces
        and 0 < tensor.nbytes <= _MOST_BYTES
    )


def _would_wait(device: torch.device) -> bool:
    """Whether work is queued. Code on a stream of its own may count on a copy that blocks."""
    stream = torch.cuda.current_stream(device)
    return stream == torch.cuda.default_stream(device) and not stream.query()


@contextmanager
def _rerouted(name: str, destination: Callable[..., _Destination]) -> Iterator[None]:
    before, method = vars(Tensor).get(name), _Rerouted(name, destination)
    try:
        setattr(Tensor, name, method)
        yield
    finally:
        method.thread = None
        if vars(Tensor).get(name) is method:
            delattr(Tensor, name) if before is None else setattr(Tensor, name, before)
