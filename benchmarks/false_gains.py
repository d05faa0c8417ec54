"""How often `autotune` claims a gain when its speed-ups do nothing, on a quiet or busy machine."""

import subprocess
import sys
from contextlib import ExitStack, nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perfnb
from perfnb.speedups.registry import SPEEDUPS

RUNS, SECONDS = 100, 3
BURSTS = """
import random, time
while True:
    until = time.perf_counter() + random.expovariate(5)
    while time.perf_counter() < until: pass
    time.sleep(random.expovariate(5))
"""


def claims_a_gain() -> tuple[bool, bool]:
    """Also whether the search had a winner to confirm."""
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    loader = DataLoader(TensorDataset(torch.randn(4096, 64), torch.randint(10, (4096,))), 64, True)
    optimizer = torch.optim.Adam(model.parameters())
    with perfnb.autotune(seconds=SECONDS, display=False) as tuning:
        while True:
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
    return tuning.speedup != 1, tuning._outcome.winner is not None


def count(machine: str) -> None:
    with ExitStack() as stack:
        for speedup in SPEEDUPS.values():
            speedup.apply = lambda *_: nullcontext()
            stack.callback(delattr, speedup, "apply")
        for _ in range(2 if machine == "busy" else 0):
            stack.callback(subprocess.Popen([sys.executable, "-c", BURSTS]).kill)
        claims, winners = map(sum, zip(*(claims_a_gain() for _ in range(RUNS)), strict=True))
    print(f"{machine}: {claims} of {RUNS} runs claimed a gain; {winners} had a winner to confirm")


def main() -> None:
    for machine in ("quiet", "busy"):
        count(machine)


if __name__ == "__main__":
    count(sys.argv[1]) if sys.argv[1:] else main()
