"""What prefetch gains on a blocked source, and what it costs on data that is in memory."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perfnb
from benchmarks.rounds import interleaved, ratios, spread

DATA = TensorDataset(torch.randn(8192, 64), torch.randint(10, (8192,)))


class Blocked:
    def __iter__(self) -> Iterator[torch.Tensor]:
        for _ in range(150):
            time.sleep(0.010)
            yield torch.ones(1, 64)


def ten_milliseconds(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    until, square = time.perf_counter() + 0.010, torch.ones(128, 128)
    while time.perf_counter() < until:
        square @ square
    return model(batch).sum()


def seconds(data: Any, prefetch: Any, **options: Any) -> float:
    """Everything after set-up."""
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    run = perfnb.train(model, data, prefetch=prefetch, device="cpu", display=False, **options)
    return run.wall - run.breakdown["setup"]


def main() -> None:
    jobs = {
        "10 ms blocked, 10 ms computing": (partial(seconds, Blocked(), step=ten_milliseconds), 3),
        "in-memory DataLoader": (partial(seconds, DataLoader(DATA, 64, True), epochs=4), 31),
        "list of batches": (partial(seconds, list(DataLoader(DATA, 64)), epochs=4), 31),
    }
    for name, (job, rounds) in jobs.items():
        job(False)
        times = interleaved({str(mode): partial(job, mode) for mode in (False, "auto", 2)}, rounds)
        print(
            f"{name}, speed against no prefetch: "
            f"auto {spread(ratios(times['False'], times['auto']))}, "
            f"a forced thread {spread(ratios(times['False'], times['2']))}",
            flush=True,
        )
