"""What a profile of a million steps adds to memory, and how long its run takes to open.

The loop is as small as a loop can be, and each side is a fresh process.
"""

import contextlib
import resource
import subprocess
import sys
import time

import perfnb

STEPS = 10**6


def peak_megabytes(profiled: bool) -> float:
    import torch

    model, x = torch.nn.Linear(2, 1), torch.ones(4, 2)
    optimizer, profile = torch.optim.SGD(model.parameters(), lr=1e-6), perfnb.profile
    with profile("million") if profiled else contextlib.nullcontext():
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def opening_seconds() -> float:
    """With the table of steps and the notebook's report, and without the imports."""
    from perfnb.views.report import html

    load, began = perfnb.load, time.perf_counter()
    run = load("million")
    assert len(run.steps) == STEPS and html.render(run._record)
    return time.perf_counter() - began


def in_fresh_process(side: str) -> float:
    command = [sys.executable, "-m", "benchmarks.million", side]
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def main() -> None:
    plain, profiled = in_fresh_process("plain"), in_fresh_process("profiled")
    print(f"peak memory: {profiled:.0f} MB against {plain:.0f} MB, {profiled - plain:.0f} MB more")
    print(f"opens in {in_fresh_process('open'):.2f} s")


if __name__ == "__main__":
    side = sys.argv[1]
    print(opening_seconds() if side == "open" else peak_megabytes(side == "profiled"))
