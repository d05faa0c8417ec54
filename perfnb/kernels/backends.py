"""Which inputs the kernels cover, and the module that serves a device."""

from __future__ import annotations

import importlib.util
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import usage

FLOATS = (torch.float32, torch.bfloat16)
MAX_ELEMENTS = 2**31 - 1
LOADING = "Compiling kernels, or loading them from the disk cache"

_HAS_NUMBA_CUDA = importlib.util.find_spec("numba_cuda") is not None
_IS_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") != "0"


def refusal(
    x: Tensor, *others: Tensor | None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> str | None:
    """Why no kernel can take these tensors, or None if one may."""
    if x.dtype not in dtypes:
        return f"there is no kernel for {x.dtype}"
    if x.is_cuda:
        if not _HAS_NUMBA_CUDA or torch.version.hip:
            return "CUDA kernels need an NVIDIA device and the `cuda12` or `cuda13` extra"
    elif not x.is_cpu:
        return f"there is no kernel for {x.device.type} devices"
    elif _IS_JIT_DISABLED:
        return "NUMBA_DISABLE_JIT is set"
    if why := why_not_ordinary(x):
        return why
    if not 0 < x.numel() <= MAX_ELEMENTS:
        return "the input is empty, or has 2**31 elements or more"
    for other in others:
        if other is not None and (
            other.device != x.device or other.dtype not in (torch.float32, x.dtype)
        ):
            return "the arguments differ in device or dtype"
    return None


def cpu_refusal(x: Tensor, *others: Tensor | None) -> str | None:
    """`refusal` for the kernels that take only float32 on the CPU."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return "the kernel is for float32 on the CPU"
    reasons = (refusal(t, x) for t in others if t is not None)
    return refusal(x, *others) or next(filter(None, reasons), None)


def needs_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def needs_torch(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or watched."""
    return torch.is_grad_enabled() or needs_dispatcher(grad) or bool(why_not_ordinary(grad))


def needs_dispatcher(x: Tensor) -> bool:
    """Whether something is watching the ops, or `x` has no memory, like some zero gradients."""
    return (
        bool(torch._C._len_torch_dispatch_stack())
        or not torch._C._has_storage(x)
        or x._is_zerotensor()
    )


def why_not_ordinary(x: Tensor) -> str | None:
    """Why `x` can only go through torch's own ops, or None for a dense tensor in eager mode."""
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
        return "the input is not an ordinary tensor"
    if not torch.compiler.is_compiling() and (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return "it ran under torch.func, forward-mode autograd or torch.jit.trace"
    return None


def device_kind(x: Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"


def backend(op: str, x: Tensor) -> Any:
    """The `cpu` or `cuda` module of an op. Both have the same functions, on dense tensors."""
    return module(f"{op}.{device_kind(x)}")


@cache
def module(name: str) -> Any:
    """A module of this package that needs Numba."""
    with usage.setting_up(LOADING):
        return importlib.import_module(f"{__package__}.{name}")
