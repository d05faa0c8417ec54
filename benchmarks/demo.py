"""How long the default run takes and what it reaches, with and without compiled kernels."""

import os
import tempfile
import time
from functools import partial

import psutil

from benchmarks.rounds import in_fresh_process, interleaved, ratios, spread

ROUNDS = 3


def measured(*flags: str, cache: str | None = None) -> tuple[float, ...]:
    began = time.perf_counter()
    run = in_fresh_process(*flags, env=cache and {**os.environ, "NUMBA_CACHE_DIR": cache})
    accuracy, peak = run.epochs["val/accuracy"], run.gauges.peak_memory_bytes.max()
    return run.wall, time.perf_counter() - began, accuracy.iloc[-1], peak / 1e6


def on_empty_caches(*flags: str) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as empty:
        found = measured(*flags, cache=empty)
        # The run's compiler may outlive it.
        processes = psutil.process_iter(["environ"])
        psutil.wait_procs([p for p in processes if empty in (p.info["environ"] or {}).values()])
        return found


def main() -> None:
    measured("--seed=0", "--epochs=1")
    sides = {
        "--plain": partial(measured, "--plain"),
        "first run": on_empty_caches,
        "first run, seeded": partial(on_empty_caches, "--seed=0"),
        "later run": measured,
    }
    seen = interleaved(sides, ROUNDS)
    plain = [result[0] for result in seen["--plain"]]
    for name, results in seen.items():
        wall, process, accuracy, peak = zip(*results, strict=True)
        print(
            f"{name}: {spread(wall, '.1f')} s, {spread(ratios(wall, plain))}× --plain's, "
            f"whole process {spread(process, '.1f')} s, "
            f"final validation accuracy {spread(accuracy, '.1%')}, peak {spread(peak, '.0f')} MB"
        )
