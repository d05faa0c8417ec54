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
from perfnb.kernels.layouts import dense, is_packed
from perfnb.kernels.norm.op import Norm, with_kernels, with_torch
from perfnb.kernels.pool.window import Pooling
from perfnb.trials.timing import Candidate

Op = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    label: str
    shape: tuple[int, int, int, int]
    ours: Op
    theirs: Op
    """Both take the input and four vectors: running mean and variance, weight and bias."""
    backward: bool = True
    pixels: bool = False


def _norm(label: str, shape: Any, activation: str, pooling: Pooling | None = None) -> Case:
    def bound(op: Op) -> Op:
        return lambda x, mean, var, *affine: op(
            x, Norm(mean, var, *affine)._replace(training=True), activation, pooling
        )

    return Case(label, shape, bound(with_kernels), bound(with_torch))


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
    _norm("batch norm", (64, 32, 96, 96), "identity"),
    _pool("2×2 max-pool", (64, 32, 96, 96), 2, backward=True),
    _pool("5×5/1 max-pool, forward", (32, 3, 224, 224), 5, 1, 2, backward=False),
    Case("crop-flip-normalise", (64, 3, 256, 256), _our_crop, _torchs_crop, False, pixels=True),
)


def cases(
    device: torch.device, dtype: torch.dtype, compile: bool
) -> Iterator[tuple[str, list[Candidate]]]:
    if why := backends.refusal(torch.ones(1, device=device, dtype=dtype)):
        raise PerfnbError(f"The kernels cannot run here: {why}; install that extra, or use 'cpu'.")
    named = ((f"{case.label}, {'×'.join(map(str, case.shape))}", case) for case in CASES)
    return ((name, _candidates(case, device, dtype, compile)) for name, case in named)


def _candidates(
    case: Case, device: torch.device, dtype: torch.dtype, compile: bool
) -> list[Candidate]:
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(case.shape, generator=generator)
    values = ((values * 256).byte() if case.pixels else values.to(dtype)).to(device)
    vectors = list((torch.rand(4, case.shape[1], generator=generator) + 0.5).to(device))
    vectors[2:] = [v.clone().requires_grad_(case.backward) for v in vectors[2:]]
    sides = [("torch", "baseline", case.theirs), ("perfnb", "candidate", case.ours)]
    if compile:
        torch.compiler.reset()  # the cases share code, and would use up its recompiles
        sides.append(("torch.compile", "candidate", torch.compile(case.theirs, dynamic=False)))
    found = []
    for layout, packed in (("NCHW", False), ("channels-last", True)):
        x = dense(values, packed).detach().requires_grad_(case.backward)
        out = case.theirs(x, *vectors).detach()
        nbytes = (x.nbytes + out.nbytes) * (2 if case.backward else 1)
        for side, role, op in sides:
            call = partial(_run, op, x, vectors, out if case.backward else None)
            found.append(Candidate(f"{side}, {layout}", role, nbytes, call))
    target = torch.empty_like(values)
    copy = Candidate("plain copy", "copy", 2 * values.nbytes, partial(target.copy_, values))
    return [*sorted(found, key=lambda candidate: candidate.role), copy]


def _run(op: Op, x: Tensor, vectors: list[Tensor], grad: Tensor | None) -> None:
    out = op(x, *vectors)
    if grad is not None:
        torch.autograd.grad(out, [x, *vectors[2:]], grad, allow_unused=True)
