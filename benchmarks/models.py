"""Well-known models under `faster`, against the strongest things that torch alone offers.

Each side trains in a fresh process. The processes take short turns, so that a slow spell of the
machine falls on them all. `python -m benchmarks.models MODEL ...` does only those models.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import perfnb
from benchmarks import architectures, batches
from benchmarks.rounds import interleaved, ratios, spread

JOBS: dict[str, tuple[Any, Any]] = {
    "resnet18": (architectures.resnet18, partial(batches.photos, 16, 224)),
    "unet": (architectures.UNet, partial(batches.masks, 2, 128)),
    "mobilenet": (architectures.mobilenet_v2, partial(batches.photos, 8, 224)),
    "gpt": (architectures.GPT, partial(batches.text, 12, 256)),
    "distilbert": (architectures.distilbert, partial(batches.passages, 8, 128)),
    "three-blocks": (architectures.three_blocks, partial(batches.photos, 64, 96)),
    "transformers-resnet18": (
        architectures.transformers_resnet18,
        partial(batches.photos, 16, 224),
    ),
}
SIDES = ("perfnb", "stock", "by hand", "compiled")
ROUNDS, WARM_UP_STEPS, TURN_SECONDS = 5, 3, 1.0


def loss_of(model: Any, batch: Any) -> torch.Tensor:
    out = model(batch[0])
    return F.cross_entropy(getattr(out, "logits", out), batch[1])


def serve(job: str, side: str) -> None:
    """For each line that it reads, it trains for a turn and answers with its figures."""
    make, batch = JOBS[job]
    torch.manual_seed(0)
    model, data, losses = make(), [batch(seed) for seed in range(4)], []
    is_tuned = side in ("by hand", "compiled")
    if is_tuned and data[0][0].ndim == 4:
        model.to(memory_format=torch.channels_last)
        data = [(x.to(memory_format=torch.channels_last), y) for x, y in data]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=is_tuned or None)
    model = torch.compile(model) if side == "compiled" else model

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(model, data[len(losses) % len(data)])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        return time.perf_counter() - began

    block = {"perfnb": perfnb.faster, "stock": nullcontext}.get(side, perfnb.retain_heap)
    with block():
        times = [step() for _ in range(WARM_UP_STEPS)]
        while True:
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
            found = {"seconds": statistics.mean(times), "peak": peak, "loss": losses[:8][-1]}
            print(json.dumps(found), flush=True)
            if not sys.stdin.readline():
                os._exit(0)
            if times[-1] < TURN_SECONDS:
                step()  # on cold caches
            times = [step()]
            while sum(times) < TURN_SECONDS:
                times.append(step())


def turn(process: Any) -> Any:
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@cache
def peak_flops() -> float:
    """The best rate of a large matrix product."""
    square, best = torch.randn(2048, 2048), float("inf")
    for _ in range(20):
        began = time.perf_counter()
        square @ square
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best


def step_flops(job: str) -> int:
    """As stock PyTorch computes it. Winograd and a causal mask need fewer."""
    make, batch = JOBS[job]
    formula = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    with FlopCounterMode(display=False, custom_mapping=formula) as counter:
        loss_of(make(), batch()).backward()
    return counter.get_total_flops()


def _convolution_backward_flops(grad: Any, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """torch's own formula leaves out the groups."""
    is_transposed, needed = rest[4], rest[-1]
    pixels = x[0] * (x if is_transposed else grad)[2:].numel()
    return 2 * pixels * weight.numel() * sum(needed[:2])


def measure(job: str, sides: Any = SIDES) -> None:
    with ExitStack() as stack:
        processes = {}
        for side in sides:
            program = f"from benchmarks.models import serve; serve{job, side}"
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, "-W", "ignore", "-c", program], **pipes)
            processes[side] = stack.enter_context(process)
            process.stdout.readline()
        turns = interleaved({side: partial(turn, p) for side, p in processes.items()}, ROUNDS)
    times = {side: [found["seconds"] for found in turns[side]] for side in sides}
    last, ideal = {side: turns[side][-1] for side in sides}, step_flops(job) / peak_flops()
    print(job)
    for side in sides:
        print(
            f"  {side}: {spread([t * 1e3 for t in times[side]], ',.0f')} ms, "
            f"{ideal / statistics.median(times[side]):.0%} of the peak, "
            f"{last[side]['peak'] / last['stock']['peak']:.2f}× stock's memory, "
            f"eighth loss {last[side]['loss']:.4f}; "
            f"perfnb is {spread(ratios(times[side], times['perfnb']))}× as fast",
            flush=True,
        )


def main() -> None:
    print(f"matrix-product peak: {peak_flops() / 1e9:.0f} GFLOP/s")
    for job in JOBS:
        measure(job)


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        measure(name)
