"""Whether `tune` keeps to its budget, finds what can be found by hand, and claims the truth.

Its code is pasted above a hand-written loop, as are the set-ups found by hand. Each runs in a fresh
process. `python -m benchmarks.tuning JOB` does one job.
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perfnb
from benchmarks.architectures import three_blocks
from benchmarks.rounds import interleaved, spread

ROUNDS = {"blocking": 4, "activations": 5, "tiny": 40}
TURN_SECONDS = 0.1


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
        return three_blocks(), DataLoader(TensorDataset(*examples(256, 3, 96, 96)), 64, True)
    return mlp(64), list(DataLoader(TensorDataset(*examples(8192, 64)), 64))


ONE = "torch.set_num_threads(1)\n"
FUSED = "optimizer = torch.optim.Adam(model.parameters(), fused=True)\n"
LAST = "model.to(memory_format=torch.channels_last)\n"
KERNELS = "model = perfnb.accelerate(model, kernels=True, display=False)\n"
HEAP = "heap = perfnb.retain_heap(); heap.__enter__()\n"
WORKERS = "loader = DataLoader(loader.dataset, 32, shuffle=True, num_workers={})\n"
BY_HAND = {
    "blocking": {
        "4 workers, fused, heap": WORKERS.format(4) + FUSED + HEAP,
        "8 workers, fused, heap": WORKERS.format(8) + FUSED + HEAP,
        "4 workers, fused, heap, 1 thread": WORKERS.format(4) + FUSED + HEAP + ONE,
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


def tuned(job: str) -> None:
    model, loader = make(job)
    optimizer, began = torch.optim.Adam(model.parameters()), time.perf_counter()
    result = perfnb.tune(model, loader, optimizer=optimizer, device="cpu", display=False)
    wall, table = time.perf_counter() - began, result.table.drop(columns="note").round(2)
    found = {"wall": wall, "speedup": result.speedup, "code": result.code, "table": str(table)}
    print(json.dumps(found))


def serve(job: str, code: str) -> None:
    """After a warm-up, for each line that it reads: samples a second over whole epochs."""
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
    print("ready", flush=True)
    for _ in sys.stdin:
        samples, began = 0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < TURN_SECONDS:
            samples += epoch()
        print(samples / seconds, flush=True)


def command(call: str) -> list[str]:
    return [sys.executable, "-W", "ignore", "-c", f"import benchmarks.tuning as t; t.{call}"]


def turn(process: Any) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def speeds(job: str, sides: dict[str, str]) -> dict[str, list[float]]:
    """The processes take short turns, so that a slow spell of the machine falls on them all."""
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = {
            name: stack.enter_context(subprocess.Popen(command(f"serve{job, code}"), **pipes))
            for name, code in sides.items()
        }
        for process in processes.values():
            next(line for line in process.stdout if line == "ready\n")
        return interleaved({n: partial(turn, p) for n, p in processes.items()}, ROUNDS[job])


def check(job: str) -> None:
    found = json.loads(subprocess.check_output(command(f"tuned({job!r})")))
    print(f"{job}: tune took {found['wall']:.1f} s\n{found['table']}\n{found['code']}", flush=True)
    seen = speeds(job, {"stock": "", "pasted": found["code"], **BY_HAND[job]})
    for name, values in seen.items():
        print(f"  {name}: {spread(values, ',.0f')} samples a second")
    means = {name: statistics.geometric_mean(values) for name, values in seen.items()}
    gain, best = means["pasted"] / means["stock"], max(means[name] for name in BY_HAND[job])
    print(
        f"  claimed {found['speedup']:.2f}×, and in a fresh process {gain:.2f}× "
        f"({gain / found['speedup'] - 1:+.0%}); {means['pasted'] / best:.0%} of the best by hand",
        flush=True,
    )


def main() -> None:
    for job in BY_HAND:
        check(job)


if __name__ == "__main__":
    check(sys.argv[1]) if sys.argv[1:] else main()
