"""The torch interface of attention with dropout."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from perfnb.kernels import backends
from perfnb.kernels.dropout.op import noise


def refusal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> str | None:
    if why := backends.cpu_refusal(q, k, v):
        return why
    if mask is not None and (why := backends.refusal(mask, dtypes=(torch.float32, torch.bool))):
        return why
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return "the mask needs a gradient"
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[:2], q.shape[3]) == (k.shape[:2], k.shape[3])
        and not (is_causal and (mask is not None or k.shape[2] > q.shape[2]))
        and (mask is None or _fits(mask, (*q.shape[:3], k.shape[2])))
    ):
        return "there is no kernel for these arguments"
    return None


def _fits(mask: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    is_plain = mask.is_cpu and 2 <= mask.ndim <= 4 and mask.shape[-1] == shape[-1]
    return is_plain and all(given in (1, wanted) for given, wanted in pairs)


def _copy(t: Tensor) -> Tensor:
    return t.clone(memory_format=torch.contiguous_format)


def _additive(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The mask as floats to add, with contiguous rows. What it repeats is stored once."""
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill_(~mask, -math.inf)
    return _copy(mask).expand(shape)


def with_given_mask(saved: Any, p: float, is_causal: bool, scale: float) -> Tensor:
    """What the kernel computes, in torch."""
    q, k, v, bias, kept = saved
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(kept[0, 0]).triu(1), -math.inf)
    return torch._safe_softmax(scores, -1) * noise(kept, p) @ v


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, *saved: Any) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.options = options
        return backends.module("attention.cpu").forward(saved, options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:4]
        if not backends.needs_torch(grad):
            found = backends.module("attention.cpu").backward(grad, saved, ctx.options)
            return None, *found, None, None
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, since the same tensor may be both the keys and the values.
            inputs = [t.view_as(t) for t in saved[:3]]
            out = with_given_mask((*inputs, *saved[3:]), *ctx.options)
        asked = [t for t, need in zip(inputs, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(out, asked, grad, create_graph=is_differentiated))
        return None, *(next(grads) if need else None for need in needed), None, None


def with_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None = None,
    generator: torch.Generator = torch.default_generator,
) -> Tensor:
    """`scaled_dot_product_attention`, for 0 < p < 1."""
    shape = (*q.shape[:3], k.shape[2])
    bias = None if mask is None else _additive(mask.detach(), shape)
    kept = backends.module("dropout.cpu").draw(math.prod(shape), 1 - p, generator).view(shape)
    options = p, bool(is_causal), q.shape[3] ** -0.5 if scale is None else scale
    # torch saves copies too, so the caller is free to change these before the backward pass.
    return _Attention.apply(options, _copy(q), _copy(k), v.contiguous(), bias, kept)
