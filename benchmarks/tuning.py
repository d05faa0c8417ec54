"""Whether `tune` keeps to its budget, finds what can be found by hand, and claims the truth.

Its code is pasted above a hand-written loop, as are the set-ups found by hand. Every run is a fresh
process. `python -m benchmarks.tuning JOB` does one job.
"""

import json
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perfnb
from benchmarks.models import three_blocks
from benchmarks.rounds import interleaved, ratios, spread

ROUNDS = 3
SECONDS = 2.5


class Remote(TensorDataset):
    def __getitem__(self, index: int) -> Any:
        time.sleep(0.001)
        return super().__getitem__(index)


def mlp(width: int) -> nn.Module:
    hidden = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def examples(count: int, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(count, *shape), torch.randint(10, (count,))


def make(job: str) -> tuple[nn.Module, Any]:
    torch.manual_seed(0)
    if job == "blocking":
        return mlp(1024), DataLoader(Remote(*examples(4096, 64)), 32, shuffle=True)
    if job == "activations":
        return three_blocks(), DataLoader(TensorDataset(*examples(384, 3, 96, 96)), 64, True)
    return mlp(64), list(DataLoader(TensorDataset(*examples(8192, 64)), 64))


ONE = "torch.set_num_threads(1)\n"
FUSED = "optimizer = torch.optim.Adam(model.parameters(), fused=True)\n"
LAST = "model.to(memory_format=torch.channels_last)\n"
KERNELS = "model = perfnb.accelerate(model, kernels=True, display=False)\n"
HEAP = "heap = perfnb.retain_heap(); heap.__enter__()\n"
WORKERS = "loader = DataLoader(loader.dataset, 32, shuffle=True, num_workers={})\n"
BY_HAND = {
    "blocking": {
        "8 workers, fused": WORKERS.format(8) + FUSED + HEAP,
        "16 workers, fused": WORKERS.format(16) + FUSED + HEAP,
        "8 workers, fused, 1 thread": WORKERS.format(8) + FUSED + HEAP + ONE,
    },
    "activations": {
        "heap, channels-last": HEAP + LAST,
        "heap, kernels, fused": HEAP + KERNELS + FUSED,
        "heap, kernels, channels-last, fused": HEAP + LAST + KERNELS + FUSED,
    },
    "tiny": {
        "fused": FUSED,
        "fused, 1 thread": FUSED + ONE,
        "fused, 1 thread, heap, gc off": FUSED + ONE + HEAP + "import gc; gc.disable()",
    },
}


def tuned(job: str) -> dict[str, Any]:
    model, loader = make(job)
    optimizer, began = torch.optim.Adam(model.parameters()), time.perf_counter()
    result = perfnb.tune(model, loader, optimizer=optimizer, device="cpu", display=False)
    wall, table = time.perf_counter() - began, result.table.drop(columns="note").round(2)
    return {"wall": wall, "speedup": result.speedup, "code": result.code, "table": str(table)}


def throughput(job: str, code: str) -> float:
    """Samples a second over whole epochs, after five steps."""
    model, loader = make(job)
    names = {**globals(), "model": model, "loader": loader}
    names["optimizer"] = torch.optim.Adam(model.parameters())
    exec(code, names)
    model, loader, optimizer = names["model"], names["loader"], names["optimizer"]

    def epoch(limit: int = -1) -> int:
        samples = 0
        for step, (x, y) in enumerate(loader, 1):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            samples += len(y)
            if step == limit:
                break
        return samples

    epoch(5)
    samples, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        samples += epoch()
    return samples / seconds


def fresh(function: str, *arguments: str) -> Any:
    code = f"import json, benchmarks.tuning as t; print(json.dumps(t.{function}(*{arguments!r})))"
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], text=True)
    return json.loads(output.splitlines()[-1])


def check(job: str) -> None:
    found = fresh("tuned", job)
    print(f"{job}: tune took {found['wall']:.1f} s\n{found['table']}\n{found['code']}", flush=True)
    sides = {"stock": "", "pasted": found["code"], **BY_HAND[job]}
    speeds = interleaved(
        {n: partial(fresh, "throughput", job, c) for n, c in sides.items()}, ROUNDS
    )
    for name, values in speeds.items():
        print(f"  {name}: {spread(values, ',.0f')} samples a second")
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    gain = medians["pasted"] / medians["stock"]
    print(
        f"  claimed {found['speedup']:.2f}×, and in fresh processes {gain:.2f}× "
        f"({gain / found['speedup'] - 1:+.0%}; by round "
        f"{spread(ratios(speeds['pasted'], speeds['stock']))}); "
        f"{medians['pasted'] / max(medians[name] for name in BY_HAND[job]):.0%} of the best by hand",
        flush=True,
    )


def main() -> None:
    for job in BY_HAND:
        check(job)


if __name__ == "__main__":
    check(sys.argv[1]) if sys.argv[1:] else main()
