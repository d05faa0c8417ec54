"""How long a large store takes to list, and long runs to open for comparison.

A command is timed in a fresh process, so starting Python and importing count; a call is timed as
in a notebook that has imported perfnb. The files are in the system's cache, as after training.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from unittest.mock import patch

import perfnb
from benchmarks.rounds import spread
from tests.support import made_up

ROUNDS = 5


def command(*words: str) -> Callable[[], object]:
    line = [sys.executable, "-m", "perfnb", *words]
    return lambda: subprocess.run(line, check=True, capture_output=True)


def report(label: str, work: Callable[[], object]) -> None:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    print(f"{label}: {spread(times)} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, PERFNB_HOME=home):
        for number in range(1000):
            made_up.run(f"run {number % 50}")
        report("`perfnb.runs()` with 1,000 runs", perfnb.runs)
        report("`perfnb runs` with 1,000 runs", command("runs"))
        for number in range(10):
            made_up.run("ab"[number % 2], 1 + number / 100, steps=10**6)
        page = f"{home}/page.html"
        label = "`perfnb.compare(html=...)` of ten runs of a million steps, among those"
        with warnings.catch_warnings(action="ignore"):
            report(label, lambda: perfnb.compare("a", "b", html=page, display=False))
        label = "`perfnb compare --html` of the same"
        report(label, command("compare", "a", "b", "--html", page))
        print(f"the page: {os.path.getsize(page) / 1e6:.2f} MB")
