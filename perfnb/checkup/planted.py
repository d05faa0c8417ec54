"""Training loops with one known fault each, written as a user would write them.

Load this with `profiling.planted()`, so that the profiler takes it for the user's code.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import perfnb

PROFILE: dict[str, Any] = {"display": False}
STEPS = 200
DIGITS = load_digits()
# Through NumPy, since a process that has started torch's threads cannot be forked.
X = torch.from_numpy((DIGITS.images / 16).astype("float32"))[:, None]
Y = torch.from_numpy(DIGITS.target)
planted: list[float] = []
"""The seconds that the fault took, by its own clock."""


def pause(seconds: float) -> None:
    began = time.perf_counter()
    time.sleep(seconds)
    planted.append(time.perf_counter() - began)


class Sleepy(Dataset):
    def __len__(self) -> int:
        return len(X)

    def __getitem__(self, at: int) -> tuple[torch.Tensor, torch.Tensor]:
        began = time.perf_counter()
        time.sleep(0.0001)
        item = X[at], Y[at]
        planted.append(time.perf_counter() - began)
        return item


class Looping(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([(row - row.mean()) / (row.std() + 1e-5) for row in x])


def cnn(*extra: nn.Module, width: int = 16) -> nn.Module:
    first = nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), *extra
    second = nn.Conv2d(width, 32, 3, padding=1, stride=1 if width == 16 else 8), nn.ReLU()
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 10))


def save_checkpoint(step: int, *_: Any) -> None:
    if step % 50 == 0:
        pause(0.1)


def loop(
    model: nn.Module,
    data: Dataset | None = None,
    after: Callable[..., Any] = lambda *_: None,
    steps: int = STEPS,
) -> perfnb.Run:
    loader = DataLoader(data or TensorDataset(X, Y), 32, shuffle=True, drop_last=True)
    optimizer, step, losses = torch.optim.Adam(model.parameters()), 0, []
    device = next(model.parameters()).device
    with perfnb.profile(**PROFILE) as run:
        while step < steps:
            for x, y in loader:
                optimizer.zero_grad()
                output = model(x.to(device))
                loss = F.cross_entropy(output, y.to(device))
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                step += 1
                after(step, output, loss)
                if step == steps:
                    break
    return run


def keeping_outputs() -> perfnb.Run:
    outputs = []
    return loop(cnn(), after=lambda step, output, loss: outputs.append(output))


def stamped_loop(device: torch.device, profiled: bool) -> tuple[Any, list[list[float]]]:
    """A loop that keeps its device busy. Return its run, and the time at each phase's ends."""
    width, rows = (512, 256) if device.type == "cpu" else (4096, 4096)
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(4)))
    optimizer, stamps = torch.optim.Adam(model.parameters(), 1e-5), []
    batches = [torch.randn(rows, width, device=device)] * 40
    loader = iter(DataLoader(batches, batch_size=None))  # type: ignore[arg-type]

    def now() -> float:
        if device.type == "cuda" and not profiled:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    with perfnb.profile(**PROFILE) if profiled else nullcontext() as run:
        for _ in batches:
            began = now()
            x, loaded = next(loader), now()
            loss, computed = model(x).mean(), now()
            loss.backward()
            derived = now()
            optimizer.step()
            optimizer.zero_grad()
            stamps.append([began, loaded, computed, derived, now()])
    return run, stamps


FAULTS = {  # the job, the kind of its top finding, and words of which its place must have one
    "sleeping __getitem__": (lambda: loop(cnn(), Sleepy(), steps=100), "input", ["__getitem__"]),
    "looping layer": (lambda: loop(cnn(Looping()), steps=100), "module", ["2"]),
    "kept outputs": (keeping_outputs, "memory-growth", ["outputs"]),
    "checkpoint": (lambda: loop(cnn(), after=save_checkpoint), "stall", ["save_checkpoint"]),
}
ON_GPU = {"sleeping __getitem__": (lambda: loop(cnn().cuda(), Sleepy()), "input", ["__getitem__"])}
