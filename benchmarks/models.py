"""Users' own models through `train`, against the strongest things that torch alone offers.

Each run is a fresh process: `python -m benchmarks.models MODEL SIDE`.
"""

import contextlib
import subprocess
import sys
from functools import partial

import torch
from torch import nn

import perfnb
from benchmarks.rounds import interleaved, ratios, spread
from perfnb.training.models import build

ROUNDS = 3


def three_blocks() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 64)):
        layers += [
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def from_transformers() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    widths = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(**widths, num_labels=10))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 256), nn.ReLU(), nn.Linear(256, 10))


RETAINED = "channels-last, heap retained"
JOBS = {  # the model, its batch, the steps of a run, and what it is measured against
    "three blocks": (
        three_blocks,
        (64, 3, 96, 96),
        14,
        ["stock", "channels-last, compiled", RETAINED],
    ),
    "resnet18": (
        partial(build, "resnet18", (3, 224, 224), 10),
        (16, 3, 224, 224),
        10,
        ["stock", RETAINED],
    ),
    "transformers ResNet-18": (from_transformers, (16, 3, 224, 224), 10, ["stock", RETAINED]),
}


def one_run(job: str, side: str) -> None:
    make, shape, steps, _ = JOBS[job]
    torch.manual_seed(0)
    model, x = make(), torch.randn(shape)
    if side.startswith("channels-last"):
        model, x = (t.to(memory_format=torch.channels_last) for t in (model, x))
    if side.endswith("compiled"):
        model = torch.compile(model)
    options = {} if side == "perfnb" else {"plain": True}
    batches = [(x, torch.randint(10, shape[:1]))] * steps
    with perfnb.retain_heap() if side == RETAINED else contextlib.nullcontext():
        perfnb.train(model, batches, device="cpu", display=False, **options)


def step_seconds(job: str, side: str) -> float:
    """The median, since a retained heap takes a few steps to stop growing."""
    subprocess.run([sys.executable, "-m", "benchmarks.models", job, side], check=True)
    return float(perfnb.load("last").steps.wall.median())


def nothing_to_replace() -> None:
    """In one process and many short runs, since two processes differ by more than is sought."""
    model, batches = mlp(), [(torch.randn(64, 3, 16, 16), torch.randint(10, (64,)))] * 100

    def seconds(kernels: str | bool) -> float:
        run = perfnb.train(model, batches, device="cpu", kernels=kernels, display=False)
        return 1 / run.throughput

    times = interleaved({"auto": partial(seconds, "auto"), "off": partial(seconds, False)}, 60)
    print(f"nothing to replace, against kernels off: {spread(ratios(times['off'], times['auto']))}")


def main() -> None:
    for job, (*_, others) in JOBS.items():
        times = interleaved({s: partial(step_seconds, job, s) for s in ("perfnb", *others)}, ROUNDS)
        print(f"{job}: {spread([t * 1e3 for t in times['perfnb']], ',.0f')} ms a step")
        for side in others:
            print(f"  against {side}: {spread(ratios(times[side], times['perfnb']))}", flush=True)
    nothing_to_replace()


if __name__ == "__main__":
    one_run(*sys.argv[1:])
