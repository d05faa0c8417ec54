"""`bench kernels`: each op beside torch's, in both layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfnb import kernels
from perfnb.errors import PerfnbError
from perfnb.kernels import backends
from perfnb.kernels.attention import op as attention_op
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.dropout import op as dropout_op
from perfnb.kernels.layouts import dense, is_packed
from perfnb.kernels.matmul import op as linear_op
from perfnb.kernels.norm.op import Norm, with_kernels, with_torch
from perfnb.kernels.pool.window import Pooling
from perfnb.trials.timing import Candidate

Op = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    label: str
    shape: tuple[int, ...]
    ours: Op
    theirs: Op
    """Both take the input and four vectors: running mean and variance, weight and bias."""
    backward: bool = True
    pixels: bool = False
    operands: tuple[tuple[int, ...], ...] = ()
    """The shapes of tensors to pass in place of the vectors."""
    is_image: bool = True


def _norm(
    label: str, shape: Any, activation: str, pooling: Pooling | None = None, adds: bool = False
) -> Case:
    def bound(op: Op) -> Op:
        def run(x: Tensor, *vectors: Any) -> Tensor:
            norm = Norm(*vectors)._replace(training=True)
            return op(x, norm, activation, pooling, x.detach() if adds else None)

        return run

    return Case(label, shape, bound(with_kernels), bound(with_torch))


def _convolution(label: str, shape: Any, weight: Any, stride: int = 1) -> Case:
    padding, groups = weight[2] // 2, shape[1] // weight[1]
    geometry = conv_op.Geometry((stride, stride), (padding, padding), groups=groups)
    given: dict[str, Any] = {"bias": None, "geometry": geometry}
    ours = partial(conv_op.with_kernels, method=str(conv_op.method_for(weight, geometry)), **given)
    return Case(label, shape, ours, partial(conv_op.with_torch, **given), operands=(weight,))


def _on_tokens(label: str, shape: Any, ours: Op, theirs: Op, *operands: Any) -> Case:
    keeping_draws = torch.random.fork_rng(devices=[])
    sides = keeping_draws(ours), keeping_draws(theirs)
    return Case(label, shape, *sides, operands=operands, is_image=False)


def _pool(label: str, shape: Any, *pooling: int, backward: bool) -> Case:
    def bound(op: Op) -> Op:
        return lambda x, *_: op(x, *pooling)

    return Case(label, shape, bound(kernels.max_pool2d), bound(F.max_pool2d), backward)


def _boxes(x: Tensor) -> tuple[int, list[int], list[int], list[bool]]:
    spare, count = x.shape[2] // 8, range(len(x))
    tops, lefts = ([n * step % (spare + 1) for n in count] for step in (5, 7))
    return x.shape[2] - spare, tops, lefts, [n % 2 == 1 for n in count]


def _our_crop(x: Tensor, mean: Tensor, std: Tensor, *_: Tensor) -> Tensor:
    return kernels.crop_flip_normalize(x, *_boxes(x), mean, std, channels_last=is_packed(x))


def _torchs_crop(x: Tensor, mean: Tensor, std: Tensor, *_: Tensor) -> Tensor:
    """Slice, and then normalise the batch in place, which is several times faster than gather."""
    size, *boxes = _boxes(x)
    crops = []
    for n, (top, left, flip) in enumerate(zip(*boxes, strict=True)):
        crop = x[n : n + 1, :, top : top + size, left : left + size]
        crops.append(crop.flip(3) if flip else crop)
    return torch.cat(crops).float().sub_(mean[:, None, None]).div_(std[:, None, None])


CASES = (
    _norm("norm + ReLU + 2×2 pool", (64, 32, 96, 96), "relu", Pooling(2)),
    _norm("norm + ReLU + 2×2 pool", (8, 16, 16, 16), "relu", Pooling(2)),
    _norm("norm + ReLU + 3×3/2 pool", (16, 64, 112, 112), "relu", Pooling(3, 2, 1)),
    _norm("norm + ReLU", (32, 64, 56, 56), "relu"),
    _norm("norm + add + ReLU", (32, 64, 56, 56), "relu", adds=True),
    _norm("norm + SiLU", (32, 64, 56, 56), "silu"),
    _norm("batch norm", (64, 32, 96, 96), "identity"),
    _pool("2×2 max-pool", (64, 32, 96, 96), 2, backward=True),
    _pool("5×5/1 max-pool, forward", (32, 3, 224, 224), 5, 1, 2, backward=False),
    Case("crop-flip-normalise", (64, 3, 256, 256), _our_crop, _torchs_crop, False, pixels=True),
)
_HEADS = (12, 6, 256, 32)
FLOAT32_CPU_CASES = (
    _convolution("3×3 convolution", (16, 64, 56, 56), (64, 64, 3, 3)),
    _convolution("3×3 convolution", (16, 512, 7, 7), (512, 512, 3, 3)),
    _convolution("3×3/2 convolution", (16, 64, 56, 56), (128, 64, 3, 3), 2),
    _convolution("3×3 depthwise convolution", (8, 144, 56, 56), (144, 1, 3, 3)),
    _convolution("7×7 depthwise convolution", (8, 96, 28, 28), (96, 1, 7, 7)),
    _on_tokens(
        "dropout",
        (12, 256, 768),
        partial(dropout_op.with_kernels, p=0.2),
        partial(F.dropout, p=0.2),
    ),
    _on_tokens(
        "causal attention with dropout",
        _HEADS,
        partial(attention_op.with_kernels, mask=None, p=0.2, is_causal=True),
        partial(F.scaled_dot_product_attention, dropout_p=0.2, is_causal=True),
        _HEADS,
        _HEADS,
    ),
    _on_tokens(
        "linear to 30,522", (256, 256), linear_op.with_kernels, F.linear, (30522, 256), (30522,)
    ),
)


def cases(
    device: torch.device, dtype: torch.dtype, compile: bool
) -> Iterator[tuple[str, list[Candidate]]]:
    if why := backends.refusal(torch.ones(1, device=device, dtype=dtype)):
        raise PerfnbError(f"The kernels cannot run here: {why}; install that extra, or use 'cpu'.")
    chosen = CASES + FLOAT32_CPU_CASES * (device.type == "cpu" and dtype == torch.float32)
    named = ((f"{case.label}, {'×'.join(map(str, case.shape))}", case) for case in chosen)
    return ((name, _candidates(case, device, dtype, compile)) for name, case in named)


def _candidates(
    case: Case, device: torch.device, dtype: torch.dtype, compile: bool
) -> list[Candidate]:
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(case.shape, generator=generator)
    values = ((values * 256).byte() if case.pixels else values.to(dtype)).to(device)
    vectors = list((torch.rand(4, case.shape[1], generator=generator) + 0.5).to(device))
    vectors[2:] = [v.clone().requires_grad_(case.backward) for v in vectors[2:]]
    if case.operands or not case.is_image:
        vectors = [torch.rand(s, generator=generator).requires_grad_() for s in case.operands]
    sides = [("torch", "baseline", case.theirs), ("perfnb", "candidate", case.ours)]
    if compile:
        torch.compiler.reset()  # the cases share code, and would use up its recompiles
        sides.append(("torch.compile", "candidate", torch.compile(case.theirs, dynamic=False)))
    found = []
    layouts = {", NCHW": False, ", channels-last": True} if case.is_image else {"": False}
    for layout, packed in layouts.items():
        x = dense(values, packed).detach().requires_grad_(case.backward)
        out = case.theirs(x, *vectors).detach()
        nbytes = (x.nbytes + out.nbytes) * (2 if case.backward else 1)
        for side, role, op in sides:
            call = partial(_run, op, x, vectors, out if case.backward else None)
            found.append(Candidate(side + layout, role, nbytes, call))
    target = torch.empty_like(values)
    copy = Candidate("plain copy", "copy", 2 * values.nbytes, partial(target.copy_, values))
    return [*sorted(found, key=lambda candidate: candidate.role), copy]


def _run(op: Op, x: Tensor, vectors: list[Tensor], grad: Tensor | None) -> None:
    out = op(x, *vectors)
    if grad is not None:
        torch.autograd.grad(
            out, [t for t in (x, *vectors) if t.requires_grad], grad, allow_unused=True
        )
