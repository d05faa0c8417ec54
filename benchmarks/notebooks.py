"""The time and memory of each shipped notebook, on one core and with empty caches.

`python -m benchmarks.notebooks NAME ...` takes only those.
"""

import contextlib
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
CACHES = ("PERFNB_HOME", "PERFNB_CACHE", "NUMBA_CACHE_DIR")


def memory_bytes() -> int:
    """The kernel's and its forks', with shared pages counted once; or the kernel's alone."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(process.memory_full_info())
    return max([sum(memory.pss for memory in found), *(memory.rss for memory in found)])


def measure(path: Path) -> str:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        os.environ.update({name: f"{folder}/{name}" for name in CACHES})
        client = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": folder}})
        began, peak, running = time.perf_counter(), 0, pool.submit(client.execute)
        while not wait([running], 0.25).done:
            peak = max(peak, memory_bytes())
        running.result()
        return f"{path.stem}: {time.perf_counter() - began:.0f} s, {peak / 1e6:.0f} MB"


def main(*names: str) -> None:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        for path in sorted(FOLDER.glob("*.ipynb")):
            if path.stem in names or not (names or path.stem == "gpu"):
                print(measure(path), flush=True)
    finally:
        os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    main(*sys.argv[1:])
