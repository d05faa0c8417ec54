"""Two gloo ranks: `train` against DistributedDataParallel, and how well a slow rank is named.

`main` starts this module under torchrun.
"""

import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import perfnb
from benchmarks.rounds import interleaved, ratios, spread
from perfnb.training.models import build

ROUNDS, STEPS, BATCH, WARM_UP = 7, 30, 32, 3
JOBS = {"convnet": (3, 32, 32), "mlp": (3, 32, 32)}
PLANTED_SECONDS = 0.01


def batches(name: str, size: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(dist.get_rank())
    inputs = torch.randn(size, *JOBS[name], generator=generator)
    return [(inputs, torch.randint(10, (size,), generator=generator))] * STEPS


def with_perfnb(name: str) -> float:
    model = build(name, JOBS[name], 10)
    run = perfnb.train(model, batches(name, BATCH), plain=True, device="cpu", display=False)
    return 1 / run.throughput


def by_hand(name: str, ranks: int) -> float:
    """Seconds a sample. One process has both cores and the doubled batch."""
    model, times = build(name, JOBS[name], 10), []
    if ranks == 2:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    torch.set_num_threads(2 // ranks)
    for inputs, labels in batches(name, 2 * BATCH // ranks) if dist.get_rank() < ranks else ():
        times.append(time.perf_counter())
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.set_num_threads(1)
    dist.barrier()
    return (times[-1] - times[WARM_UP]) / (STEPS - 1 - WARM_UP) / (2 * BATCH) if times else 1.0


class Slow(TensorDataset):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        time.sleep(PLANTED_SECONDS / 8 * dist.get_rank())
        return super().__getitem__(index)


def blamed(kind: type[TensorDataset]) -> list[tuple[str, str]]:
    data = kind(torch.zeros(1600, 3, 16, 16), torch.arange(1600) % 10)
    run = perfnb.train("convnet", data, batch_size=8, plain=True, device="cpu", display=False)
    return [(f.where, f.cause) for f in run.findings if f.kind == "straggler"]


def on_each_rank() -> None:
    dist.init_process_group("gloo")
    lines = []
    for name in JOBS:
        sides = {"DDP": partial(by_hand, name, 2), "one process": partial(by_hand, name, 1)}
        times = interleaved({"perfnb": partial(with_perfnb, name), **sides}, ROUNDS)
        lines.append(f"{name}: {spread([1 / t for t in times['perfnb']], ',.0f')} samples a second")
        lines += [f"  against {s}: {spread(ratios(times[s], times['perfnb']))}" for s in sides]
    named = sum(blamed(Slow) == [("rank 1", "data")] for _ in range(10))
    alarms = sum(bool(blamed(TensorDataset)) for _ in range(20))
    lines.append(f"a slow rank named with its cause: {named} of 10; false alarms: {alarms} of 20")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main() -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "--master-addr=127.0.0.1", "-m", __name__], check=True)


if __name__ == "__main__":
    on_each_rank()
