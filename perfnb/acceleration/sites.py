"""What an accelerated model calls in place of an op: the kernel or torch, as chosen."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perfnb.acceleration import layout, trials
from perfnb.acceleration.choices import Choice, choose
from perfnb.kernels import usage
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.layouts import is_packed
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.norm.op import Norm
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling

MIN_ELEMENTS = 1 << 15
"""Below this, calling a kernel from Python takes longer than torch takes for the whole op."""
_TRIAL_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
_FORCED = Choice(True, "kernels=True")
_SMALL = Choice(False, "the input is too small to gain")


def norm_of(module: nn.BatchNorm2d, x: Tensor) -> Norm:
    """What the module's own `forward` would pass to `batch_norm`; this counts the batch, too."""
    module._check_input_dim(x)
    momentum, tracking = module.momentum, module.training and module.track_running_stats
    if tracking and module.num_batches_tracked is not None:
        module.num_batches_tracked.add_(1)
        momentum = 1 / float(module.num_batches_tracked) if momentum is None else momentum
    mean, var = module.running_mean, module.running_var
    training = module.training or (mean is None and var is None)
    if module.training and not tracking:
        mean = var = None
    return Norm(mean, var, module.weight, module.bias, training, momentum or 0.0, module.eps)


def pooling_of(module: nn.MaxPool2d) -> Pooling:
    return Pooling(
        module.kernel_size, module.stride, module.padding, module.dilation, module.ceil_mode
    )


def batch_norm(x: Tensor, norm: Any, relu: bool, pooling: Any, forced: bool) -> Tensor:
    """`norm` and `pooling` are modules, or the arguments of the functional forms."""
    norm = norm_of(norm, x) if isinstance(norm, nn.BatchNorm2d) else Norm(*norm)
    pooling = None if pooling is None else _pooling(pooling)
    name = norm_op.name_of(relu, pooling)
    needs = tuple(None if t is None else (t.dtype, t.requires_grad) for t in norm[:4])

    def trial(sample: Tensor, generator: torch.Generator) -> Choice:
        def made(like: Tensor | None, low: float) -> Tensor | None:
            if like is None:
                return None
            values = torch.rand(like.shape, generator=generator, device="cpu") * 2 + low
            return values.to(like).requires_grad_(like.requires_grad)

        vectors = [made(t, low) for t, low in zip(norm[:4], (-1, 0.5, -1, -1), strict=True)]

        def run(op: Callable[..., Tensor], dtype: torch.dtype | None) -> list[Tensor]:
            inputs = [None if t is None else _copy(t, dtype) for t in vectors]
            leaves = [sample if dtype is None else _copy(sample, dtype), *inputs]
            out = op(leaves[0], Norm._make([*inputs, *norm[4:]]), relu, pooling)
            present = [t for t in leaves if t is not None]
            return trials.with_gradients([out, *(t for t in inputs[:2] if t is not None)], present)

        return _contest(run, norm_op.with_kernels, norm_op.with_torch, sample)

    refusal = norm_op.refusal(x, norm, pooling)
    use = _decide(name, x, refusal, forced, (norm.training, needs, pooling), trial)
    return (norm_op.with_kernels if use else norm_op.with_torch)(x, norm, relu, pooling)


def max_pool(x: Tensor, pooling: Any, forced: bool) -> Tensor:
    pooling = _pooling(pooling)

    def trial(sample: Tensor, _: torch.Generator) -> Choice:
        def run(op: Callable[..., Tensor], dtype: torch.dtype | None) -> list[Tensor]:
            leaf = sample if dtype is None else _copy(sample, dtype)
            return trials.with_gradients([op(leaf, pooling)], [leaf])

        return _contest(run, pool_op.with_kernels, _pool_with_torch, sample)

    use = _decide("max_pool2d", x, pool_op.refusal(x, pooling), forced, pooling, trial)
    return (pool_op.with_kernels if use else _pool_with_torch)(x, pooling)


def convolution(x: Tensor, layer: nn.Conv2d, forced: bool) -> Tensor:
    weight, bias, geometry = layer.weight, layer.bias, (layer.stride, layer.padding)

    def as_usual() -> Tensor:
        return layer._conv_forward(x, layout.with_plain_gradient(weight), bias)

    if layer.padding == "same" and all(size % 2 for size in weight.shape[2:]):
        geometry = layer.stride, tuple(size // 2 for size in weight.shape[2:])
    ordinary = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    ordinary &= all(isinstance(pair, tuple) and len(pair) == 2 for pair in geometry)
    if not (ordinary and x.is_cpu and weight.requires_grad and torch.is_grad_enabled()):
        return as_usual()

    def trial(sample: Tensor, generator: torch.Generator) -> Choice:
        def made(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=generator, device="cpu").requires_grad_()

        leaves = [sample, made(weight), *([] if bias is None else [made(bias)])]

        def run(op: Callable[..., Tensor], _: torch.dtype | None) -> list[Tensor]:
            return trials.with_gradients([op(*[*leaves, None][:3], *geometry)], leaves)

        return _contest(run, conv_op.with_kernels, conv_op.with_torch, sample)

    variant, refusal = (weight.shape, bias is None, geometry), conv_op.refusal(x, weight, bias)
    growth = len(weight) / (weight.shape[1] * math.prod(layer.stride))
    use = _decide(
        "conv2d_weight_gradient", x, refusal, forced, variant, trial, max(1, round(growth))
    )
    return conv_op.with_kernels(x, weight, bias, *geometry) if use else as_usual()


def _pool_with_torch(x: Tensor, pooling: Pooling) -> Any:
    return F.max_pool2d(x, *pooling)


def _pooling(given: Any) -> Pooling:
    arguments = pooling_of(given) if isinstance(given, nn.MaxPool2d) else given
    return Pooling._make(tuple(v) if isinstance(v, list | tuple) else v for v in arguments)


def _copy(t: Tensor, dtype: torch.dtype | None) -> Tensor:
    return t.detach().to(dtype or t.dtype, copy=True).requires_grad_(t.requires_grad)


def _decide(
    name: str,
    x: Tensor,
    refusal: str | None,
    forced: bool,
    variant: Any,
    trial: Callable[[Tensor, torch.Generator], Choice],
    growth: int = 1,
) -> bool:
    """`growth` is how many times larger than `x` the op's output is."""
    if refusal:
        choice = Choice(False, refusal)
    elif forced or x.numel() * growth < MIN_ELEMENTS:
        choice = _FORCED if forced else _SMALL
    else:
        # Sizes within a factor of two share a trial, and so do all above the trial's own size,
        # which bounds the trials of a model whose shapes keep changing.
        limit = _TRIAL_ELEMENTS[x.device.type] // growth
        size = min(x.numel(), limit).bit_length(), min(x.shape[-1], 32).bit_length()
        gradients = torch.is_grad_enabled(), x.requires_grad
        channels = x.shape[1] if x.ndim != 3 or name != "max_pool2d" else None
        question = name, variant, x.ndim, channels, size, x.dtype, is_packed(x), gradients
        choice = choose(question, x.device, lambda: _try(trial, x, limit))
    usage.count(name, x, "numba" if choice.use else "torch", choice.why)
    return choice.use


def _try(trial: Callable[[Tensor, torch.Generator], Choice], x: Tensor, limit: int) -> Choice:
    generator = torch.Generator().manual_seed(0)
    rows = min(len(x), max(2, limit * len(x) // x.numel()))
    values = torch.randn(rows, *x.shape[1:], generator=generator, device="cpu") + 0.5
    layout = torch.channels_last if x.ndim == 4 and x.stride(1) == 1 else torch.contiguous_format
    sample = values.to(x.device, x.dtype, memory_format=layout).requires_grad_(x.requires_grad)
    with trials.apart():
        return trial(sample, generator)


def _contest(run: Callable[..., list[Tensor]], ours: Any, theirs: Any, sample: Tensor) -> Choice:
    try:
        found = run(ours, None)
    except Exception as error:
        # A CUDA set-up can be broken in many ways, and torch can do the op in all of them.
        if not sample.is_cuda or isinstance(error, torch.OutOfMemoryError):
            raise
        return Choice(False, f"the kernel did not run ({type(error).__name__}: {error!s:.200})")
    # The kernels' arithmetic is float32 whatever the dtype, so that is what they must match.
    if not trials.agree(found, run(theirs, torch.float32), sample.dtype != torch.float32):
        return Choice(False, "it disagreed with torch in a trial")
    del found
    return trials.race(lambda: run(ours, None), lambda: run(theirs, None), sample.device)
