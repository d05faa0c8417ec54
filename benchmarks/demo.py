"""How long the default run takes and what it reaches, with and without compiled kernels."""

import os
import tempfile
import time

from benchmarks.rounds import in_fresh_process, spread

ROUNDS = 3


def main() -> None:
    seen: dict[str, list[tuple[float, ...]]] = {"first run": [], "second run": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as empty:
            for results in seen.values():
                began = time.perf_counter()
                run = in_fresh_process(env={**os.environ, "NUMBA_CACHE_DIR": empty})
                process = time.perf_counter() - began
                accuracy, peak = run.epochs["val/accuracy"], run.gauges.peak_memory_bytes.max()
                results.append((run.wall, process, accuracy.iloc[-1], peak / 1e6))
    for name, results in seen.items():
        wall, process, accuracy, peak = zip(*results, strict=True)
        print(
            f"{name}: {spread(wall, '.1f')} s, whole process {spread(process, '.1f')} s, "
            f"final validation accuracy {spread(accuracy, '.1%')}, peak {spread(peak, '.0f')} MB"
        )
