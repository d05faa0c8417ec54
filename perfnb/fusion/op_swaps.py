"""Puts kernels in place of single ops while a model's forward runs, with no tracing.

A torch function mode sees each call, however the model spells it. A swapped op gives its result in
the layout that torch would, so nothing around it can tell. Each function below returns None to
leave the call to torch, which also raises any error about its arguments.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, overrides

from perfnb.fusion import agreement, channels_last, choosing, purity, rules
from perfnb.kernels.attention import op as attention_op
from perfnb.kernels.backends import needs_gradient, why_not_ordinary
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.dropout import op as dropout_op
from perfnb.kernels.layouts import is_packed
from perfnb.kernels.matmul import op as linear_op
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling, hashable

NAMES = frozenset(
    {"dropout", "attention", "linear", *(f"conv2d_{method}" for method in conv_op.METHODS)}
)
"""The ops that tracing never replaces, as a run reports them."""
REPLAYED = "it ran under activation checkpointing or offloading"
WATCHED = "a tool such as a FLOP counter is watching torch's ops"


def _convolution(
    mode: Swapping,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    geometry = conv_op.geometry_of(weight, stride, padding, dilation, groups)
    method: Any = geometry and conv_op.method_for(weight.shape, geometry)

    def rule() -> rules.Choice:
        pixels = math.prod(geometry.output_shape(input.shape, weight.shape)) // len(weight)
        learns = needs_gradient(weight)
        sizes = input.numel(), is_packed(input), weight.shape, pixels
        return rules.for_convolution(method, *sizes, learns)

    if method and mode.decide(
        f"conv2d_{method}",
        input,
        conv_op.refusal(input, weight, bias, geometry),
        rule,
        (agreement.convolution, method),
    ):
        return conv_op.with_kernels(input, weight, bias, geometry, method)
    if not (why_not_ordinary(input) or why_not_ordinary(weight)) and is_packed(input):
        weight = channels_last.with_plain_gradient(weight)
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _linear(mode: Swapping, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    use = (weight.ndim == 2 and len(weight) >= linear_op.FEWEST_OUTPUTS) and mode.decide(
        "linear",
        input,
        linear_op.refusal(input, weight, bias),
        lambda: rules.for_linear(input.shape[:-1].numel()),
        (agreement.linear,),
    )
    return linear_op.with_kernels(input, weight, bias) if use else None


def _batch_norm(mode: Swapping, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """For a functional call in code that is not traced. So is `_max_pool`."""
    norm = norm_op.Norm(*args, **kwargs)
    if input.ndim != 4 or input.is_nested or input.layout != torch.strided:
        return None
    kind = needs_gradient(input, norm.weight, norm.bias), norm.training, "identity", None, False
    use = mode.decide(
        "batch_norm",
        input,
        norm_op.refusal(input, norm, None),
        lambda: rules.for_batch_norm(input, norm.training, "identity", None),
        (agreement.batch_norm, input.dtype, is_packed(input), *kind),
    )
    return norm_op.with_kernels(input, norm, "identity", None) if use else None


def _max_pool(
    mode: Swapping, input: Tensor, *args: Any, return_indices: bool = False, **kwargs: Any
) -> Tensor | None:
    if return_indices or input.ndim != 4 or input.is_nested or input.layout != torch.strided:
        return None
    pooling = hashable(Pooling(*args, **kwargs))
    use = mode.decide(
        "max_pool2d",
        input,
        pool_op.refusal(input, pooling),
        lambda: rules.for_max_pool(input),
        (agreement.max_pool, input.dtype, is_packed(input), needs_gradient(input), pooling),
    )
    return pool_op.with_kernels(input, pooling) if use else None


def _drops_some(p: Any) -> bool:
    return isinstance(p, float) and 0 < p < 1


def _dropout(
    mode: Swapping, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    if training is not True or not _drops_some(p):
        return None
    refusal = "it works in place" if inplace else dropout_op.refusal(input)
    use = mode.decide(
        "dropout", input, refusal, lambda: rules.for_dropout(input.numel()), (agreement.dropout,)
    )
    return dropout_op.with_kernels(input, p) if use else None


def _attention(
    mode: Swapping,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not _drops_some(dropout_p):  # torch then has a flash kernel
        return None
    if enable_gqa and query.ndim == key.ndim == value.ndim == 4 and not query.is_nested:
        repeats = (max(1, query.shape[1] // max(1, t.shape[1])) for t in (key, value))
        key, value = (t.repeat_interleave(n, 1) for t, n in zip((key, value), repeats, strict=True))
    use = mode.decide(
        "attention",
        query,
        attention_op.refusal(query, key, value, attn_mask, is_causal),
        lambda: rules.for_dropout(query.shape[:3].numel() * key.shape[2]),
        (agreement.attention,),
    )
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale
    return attention_op.with_kernels(*arguments) if use else None


@cache
def _transparent(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to the mode."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _multi_head_attention(mode: Swapping, *args: Any, **kwargs: Any) -> Any:
    """A mode is off while it handles a call, and would miss the ops inside this one."""
    with mode:
        return _transparent(F.multi_head_attention_forward)(*args, **kwargs)


_SWAPS: dict[Any, Callable[..., Any]] = {
    torch.conv2d: _convolution,
    F.linear: _linear,
    F.batch_norm: _batch_norm,
    F.max_pool2d: _max_pool,
    F.dropout: _dropout,
    torch.dropout: lambda mode, input, p, train: _dropout(mode, input, p, train),
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
}


class Swapping(overrides.TorchFunctionMode):
    def __init__(self, forced: bool) -> None:
        super().__init__()
        self._forced = forced

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in _SWAPS and set(kinds) <= {Tensor}:
            found = None if "out" in kwargs else _SWAPS[func](self, *args, **kwargs)
            if found is not None:
                return found
        return func(*args, **kwargs)

    def decide(self, name: str, x: Tensor, refusal: str | None, rule: Any, check: Any) -> bool:
        if not refusal and choosing.saves_through_hooks():
            # The repeat would run in the backward pass, outside this mode.
            refusal = REPLAYED
        if not refusal and torch._C._len_torch_dispatch_stack():
            refusal = WATCHED
        # Only the check can tell whether this build of torch draws its masks as the kernel does.
        draws = name in ("dropout", "attention")
        return choosing.decide(name, x, refusal, self._forced, rule, lambda: check, draws)


def is_active() -> bool:
    return any(isinstance(mode, Swapping) for mode in overrides._get_current_function_mode_stack())


def paused() -> AbstractContextManager[Any]:
    """For perfnb's own code, which the mode would slow down."""
    is_on_top = isinstance(overrides._get_current_function_mode(), Swapping)
    return overrides._pop_mode_temporarily() if is_on_top else nullcontext()


def is_on_cpu(model: nn.Module) -> bool:
    first = next(model.parameters(), None)
    return first is None or first.is_cpu


def found_in(model: nn.Module) -> list[str]:
    """Name the kinds of op that `model` seems to have. Only running it shows which it calls."""
    found: set[str] = set()
    names_of: Any = cache(lambda kind: purity.names_in(kind.forward))
    for module in model.modules() if is_on_cpu(model) else ():
        names = set() if purity.is_from_torch(type(module)) else names_of(type(module))
        if isinstance(module, nn.Conv2d) or "conv2d" in names:
            found.add("convolution")
        if isinstance(module, nn.Linear) and module.out_features >= linear_op.FEWEST_OUTPUTS:
            found.add("a linear layer with very many outputs")
        if (isinstance(module, nn.Dropout) and module.p) or (
            "dropout" in names and not isinstance(getattr(module, "dropout", None), nn.Module)
        ):
            found.add("dropout")
        if (isinstance(module, nn.MultiheadAttention) and module.dropout) or (
            "scaled_dot_product_attention" in names or getattr(module, "attention_dropout", None)
        ):
            found.add("attention")
    return sorted(found)
