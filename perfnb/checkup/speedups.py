"""Each GPU speed-up against stock PyTorch, in `train` and in a hand-written loop."""

from __future__ import annotations

import importlib.util
import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import perfnb
from perfnb.checkup.loading import keep_busy
from perfnb.options import OFF, as_keywords
from perfnb.records.checkup import Check, Skip, require
from perfnb.speedups.gpu import has_native_bfloat16

_ROUNDING, _COARSE = 0.03, 0.15
"""The largest difference from stock's weights, as a share of how far training moved those."""
_EPOCHS, _ACCUMULATE = 2, 2


def checks(device: torch.device) -> dict[str, Check]:
    cases = [
        ("pin_memory", True, _ROUNDING),
        ("cudnn_benchmark", True, _ROUNDING),
        ("channels_last", True, _ROUNDING),
        ("fused", True, _ROUNDING),
        ("tf32", True, _COARSE),
        ("precision", "float16", _COARSE),
        ("precision", "bfloat16", _COARSE),
    ]
    return _named(device, cases)


def compiled_checks(device: torch.device) -> dict[str, Check]:
    return _named(device, [("compile", "cuda-graphs", _COARSE)])


def _named(device: torch.device, cases: list[tuple[str, Any, float]]) -> dict[str, Check]:
    return {
        f"{device.type}: {as_keywords({case[0]: case[1]})}": partial(against_stock, device, *case)
        for case in cases
    }


def _job(device: torch.device) -> tuple[nn.Module, DataLoader[Any], torch.optim.Optimizer]:
    torch.manual_seed(0)
    convolutions = nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Tanh()
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * 8 * 8, 8)).to(device)
    images = torch.randn(128, 8, 12, 12)
    loader = DataLoader(TensorDataset(images, images.mean((2, 3)).argmax(1)), 16)
    return model, loader, torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)


def _weights(model: nn.Module) -> Tensor:
    return torch.cat([weight.detach().reshape(-1).cpu() for weight in model.parameters()])


def _by_hand(device: torch.device) -> tuple[Tensor, Tensor]:
    """The last weights and every output. The loop does what a careless speed-up would break."""
    (model, loader, optimizer), outputs = _job(device), []
    for _ in range(_EPOCHS):
        for number, (images, labels) in enumerate(loader, 1):
            keep_busy(device, 10_000_000)
            x, y = images.to(device), labels.to(device)
            if x is not images:
                images.fill_(torch.nan)
            output = model(x)
            (F.cross_entropy(output, y) / _ACCUMULATE).backward()
            outputs.append(output.detach())
            if number % _ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
    return _weights(model), torch.cat(outputs).cpu()


def _by_train(device: torch.device, **options: Any) -> Tensor:
    model, loader, optimizer = _job(device)
    options |= {"epochs": _EPOCHS, "accumulate": _ACCUMULATE, "display": False}
    perfnb.train(model, loader, optimizer=optimizer, device=device, **options)
    return _weights(model)


def _gap(ours: Tensor, stock: Tensor, start: Tensor | float = 0.0) -> float:
    return float((ours - stock).norm() / (stock - start).norm())


def against_stock(device: torch.device, name: str, value: Any, tolerance: float) -> str:
    if value == "bfloat16" and not has_native_bfloat16(device):
        raise Skip("this device only emulates bfloat16")
    if name == "compile" and importlib.util.find_spec("triton") is None:
        raise Skip("torch.compile needs Triton, which is not installed")
    options = {**OFF, name: value}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "perfnb left")
        with perfnb.faster(**options) as applied:  # first, as cuDNN keeps its first algorithms
            weights, outputs = _by_hand(device)
    if name in applied.left_out:
        raise Skip(applied.left_out[name])
    start, (stock_weights, stock_outputs) = _weights(_job(device)[0]), _by_hand(device)
    gaps = {
        "the weights in faster": _gap(weights, stock_weights, start),
        "the outputs in faster": _gap(outputs, stock_outputs),
        "the weights in train": _gap(_by_train(device, **options), stock_weights, start),
    }
    for what, gap in gaps.items():
        require(gap <= tolerance, f"{what} differ from stock's by {gap:.1%}")
    return f"training is within {max(gaps.values()):.2%} of stock"


def train_on_mps() -> str:
    cpu = torch.device("cpu")
    gap = _gap(_by_train(torch.device("mps")), _by_hand(cpu)[0], _weights(_job(cpu)[0]))
    require(gap <= _ROUNDING, f"the weights differ from the CPU's by {gap:.1%}")
    return f"training is within {gap:.2%} of the CPU's"
