"""The torch face of the fused block."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb.memory.cache import new_images


def batch_norm_relu_pool(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`max_pool2d(relu(batch_norm(input, ...)), 2)`, reading `input` once in each direction.

    The arguments are those of `torch.nn.functional.batch_norm`. Float32 on the CPU runs in Numba,
    fastest when channels-last; anything else, mistakes included, goes to torch.
    """
    if not _covered(input, running_mean, running_var, weight, bias, training, eps):
        return _reference(input, running_mean, running_var, weight, bias, training, momentum, eps)
    x = input.contiguous(memory_format=torch.channels_last)
    out = _Fused.apply(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return out.contiguous() if input.is_contiguous() and x is not input else out


def _reference(input: Tensor, *norm_arguments: Any) -> Tensor:
    return F.max_pool2d(F.relu(F.batch_norm(input, *norm_arguments)), 2)


def _covered(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
) -> bool:
    vectors = [t for t in (mean, var, weight, bias) if t is not None]
    return (
        x.ndim == 4
        and x.numel() > 0
        and min(x.shape[2:]) >= 2
        and eps > 0
        and (mean is None) == (var is None)
        and (training or mean is not None)
        and all(t.is_cpu and t.dtype == torch.float32 for t in (x, *vectors))
        and all(t.shape == (x.shape[1],) for t in vectors)
    )


def _flat(images: Tensor) -> npt.NDArray[Any]:
    return images.detach().permute(0, 2, 3, 1).numpy().reshape(-1)


def _vector(values: Tensor | None, size: int, default: float) -> npt.NDArray[Any]:
    return np.full(size, default, np.float32) if values is None else values.detach().numpy()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        from perfnb.kernels.jit import launch, task_count
        from perfnb.kernels.norm_pool import cpu

        n, c, h, w = x.shape
        values, gain = _flat(x), _vector(weight, c, 1)
        winners = new_images(n, c, h // 2, w // 2, channels_last=True)
        tasks = task_count(n * ((h + 1) // 2))
        sums = np.zeros((tasks, 2, c))
        sign = np.sign(gain)
        args = values, h, w, sign, _flat(winners), sums
        launch(cpu.scan, cpu.scan_threaded, tasks, x.numel(), *args)

        with np.errstate(all="ignore"):  # NaN and infinity pass through in silence, as in torch
            if training:
                count = n * h * w
                shift, square = sums.sum(0) / count
                mean, var = values[:c] + shift, np.maximum(square - shift * shift, 0)
                if running_mean is not None and running_var is not None:
                    unbiased = var * count / (count - 1)
                    for running, new in ((running_mean, mean), (running_var, unbiased)):
                        old = running.detach().numpy()
                        old[:] = (1 - momentum) * old.astype(np.float64) + momentum * new
            else:
                mean, var = (
                    _vector(t, c, 0).astype(np.float64) for t in (running_mean, running_var)
                )
            inv_std = 1 / np.sqrt(var + eps)
            affine = np.array([mean, gain * inv_std, _vector(bias, c, 0), sign], np.float32)

        out = new_images(n, c, h // 2, w // 2, channels_last=True)
        flat = _flat(winners), affine, _flat(out)
        launch(cpu.activate, cpu.activate_threaded, tasks, out.numel(), *flat)
        ctx.save_for_backward(x, weight, bias, winners)
        ctx.state = affine, inv_std, tasks, training
        ctx.replay = (None, None) if training else (running_mean, running_var), eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from perfnb.kernels.jit import launch
        from perfnb.kernels.norm_pool import cpu

        if torch.is_grad_enabled():
            return (*_differentiable_gradients(ctx, grad), *[None] * 5)
        x, weight, bias, winners = ctx.saved_tensors
        affine, inv_std, tasks, training = ctx.state
        n, c, h, w = x.shape
        g = _flat(grad.contiguous(memory_format=torch.channels_last))
        sums = np.zeros((tasks, 2, c))
        args = g, _flat(winners), affine, sums
        launch(cpu.reduce_gradient, cpu.reduce_gradient_threaded, tasks, g.size, *args)

        terms = np.zeros((6, c), np.float32)
        terms[:4] = affine
        with np.errstate(all="ignore"):
            d_bias, moment = sums.sum(0)
            d_weight = moment * inv_std
            if training:
                share = -affine[1] / (n * h * w)
                terms[4:] = share * d_bias, share * d_weight * inv_std
        dx = None
        if ctx.needs_input_grad[0]:
            dx = new_images(n, c, h, w, channels_last=True)
            flat = _flat(x), h, w, g, terms, _flat(dx)
            launch(cpu.input_gradient, cpu.input_gradient_threaded, tasks, x.numel(), *flat)
        return (
            dx,
            None if weight is None else torch.from_numpy(d_weight).float(),
            None if bias is None else torch.from_numpy(d_bias).float(),
            *[None] * 5,
        )


def _differentiable_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """For double backward: run the block again in torch, which can differentiate its gradient."""
    x, weight, bias, _ = ctx.saved_tensors
    running, eps = ctx.replay
    out = _reference(x, *running, weight, bias, ctx.state[-1], 0.0, eps)
    needed = ctx.needs_input_grad[:3]
    inputs = [t for t, need in zip((x, weight, bias), needed, strict=True) if need]
    found = iter(torch.autograd.grad(out, inputs, grad, create_graph=True))
    return [next(found) if need else None for need in needed]
