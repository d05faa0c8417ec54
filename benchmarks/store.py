"""How long a large store takes to list, and long runs to open for comparison.

Each is timed in a fresh process, so starting Python and importing count. The files are in the
system's cache, as they are after training.
"""

import os
import subprocess
import sys
import tempfile
import time
from unittest.mock import patch

from benchmarks.rounds import spread
from tests.support import made_up

ROUNDS = 5


def report(label: str, *words: str) -> None:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "perfnb", *words], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    print(f"{label}: {spread(times)} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, PERFNB_HOME=home):
        for number in range(1000):
            made_up.run(f"run {number % 50}")
        report("`perfnb runs` with 1,000 runs", "runs")
        for number in range(10):
            made_up.run("ab"[number % 2], 1 + number / 100, steps=10**6)
        page = f"{home}/page.html"
        label = "`perfnb compare --html` of ten runs of a million steps, among those"
        report(label, "compare", "a", "b", "--html", page)
        print(f"the page: {os.path.getsize(page) / 1e6:.2f} MB")
