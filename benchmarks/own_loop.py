"""What `faster` and `autotune` do for unchanged scripts, and whether `autotune` claims the truth.

Each script in jobs/ is tuned once. Then it runs on stock PyTorch, under `faster()`, and under the
tuned options, each in a fresh process. The processes take short turns, so that a slow spell of the
machine falls on them all. `python -m benchmarks.own_loop JOB ...` does only those jobs.
"""

import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from torch.optim.optimizer import register_optimizer_step_post_hook

import perfnb
from benchmarks.rounds import interleaved

JOBS = {path.stem: str(path) for path in sorted(Path(__file__).with_name("jobs").glob("*.py"))}
ROUNDS, TURN_SECONDS, WARM_UP_STEPS = 10, 0.7, 5
SETTLING_SECONDS = 0.3
"""After a pause, caches are cold, page faults cost more, and other threads still spin."""
BUDGET = 60


def answers() -> TextIO:
    """The pipe to the parent. What the script itself prints is dropped."""
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return pipe


class Done(BaseException):
    pass


def tune(job: str) -> None:
    pipe = answers()

    def end_once_tuned(*_: Any) -> None:
        nonlocal was_busy
        is_busy = bool(tuning._record.activity)
        if was_busy and not is_busy:
            raise Done
        was_busy = is_busy

    was_busy = False
    with perfnb.autotune(BUDGET, display=False) as tuning:
        register_optimizer_step_post_hook(end_once_tuned)
        with suppress(Done):
            runpy.run_path(JOBS[job], run_name="__main__")
    table = tuning.table.query("runs > 0").drop(columns="note").round(2)
    found = {"speedup": tuning.speedup, "options": tuning.options, "table": str(table)}
    print(json.dumps({**found, "seconds": tuning._outcome.spent}), file=pipe, flush=True)


def serve(job: str, options: dict[str, Any] | str | None) -> None:
    """For each line that it reads, it trains for a turn and answers with the seconds per step."""
    pipe, first, steps = answers(), None, 0
    settled, timed = math.inf, []

    def after_step(optimizer: Any, *_: Any) -> None:
        nonlocal first, steps, settled, timed
        if optimizer is not (first := first or optimizer):
            return
        steps, now = steps + 1, time.perf_counter()
        timed += [now] * (now >= settled)
        if steps == WARM_UP_STEPS or (timed and now - timed[0] >= TURN_SECONDS):
            print(timed and (now - timed[0]) / (len(timed) - 1), file=pipe, flush=True)
            if not sys.stdin.readline():
                os._exit(0)
            settled, timed = time.perf_counter() + SETTLING_SECONDS, []

    with perfnb.faster(**options) if isinstance(options, dict) else nullcontext():
        register_optimizer_step_post_hook(after_step)
        names = runpy.run_path(JOBS[job], run_name="job" if options == "train" else "__main__")
        perfnb.train(names["model"], names["loader"], epochs=1000, device="cpu", display=False)


def start(call: str) -> Any:
    command = [sys.executable, "-W", "ignore", "-c", f"import benchmarks.own_loop as b; b.{call}"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def turn(process: Any) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def check(job: str) -> None:
    with start(f"tune({job!r})") as process:
        found = json.loads(process.stdout.readline())
    sides = {"stock": None, "faster": {}, "tuned": found["options"]}
    if job == "three_blocks":
        sides["train"] = "train"
    with ExitStack() as stack:
        processes = {n: stack.enter_context(start(f"serve{job, o}")) for n, o in sides.items()}
        for process in processes.values():
            process.stdout.readline()
        times = interleaved({name: partial(turn, p) for name, p in processes.items()}, ROUNDS)
    means = {name: statistics.geometric_mean(values) for name, values in times.items()}
    gains = {name: means["stock"] / mean for name, mean in means.items()}
    print(
        f"{job}: {means['stock'] * 1e3:.3g} ms a step; faster() {gains['faster']:.2f}×; "
        f"tune claimed {found['speedup']:.2f}× after {found['seconds']:.0f} s, and a fresh process "
        f"gave {gains['tuned']:.2f}× (the claim is {found['speedup'] / gains['tuned'] - 1:+.0%})"
        + (
            f"; faster() has {gains['faster'] / gains['train']:.0%} of train's speed"
            if "train" in gains
            else ""
        ),
        f"\n{found['table']}\n",
        flush=True,
    )


def main() -> None:
    for job in JOBS:
        check(job)


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        check(name)
