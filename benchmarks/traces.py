"""How long a 300 MB torch.profiler trace takes to import, and how much memory that needs.

The trace is made up, with small events and no stacks, which gives the most events for its size.
It is imported by a fresh process, so starting Python counts.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.traces import MS, Job

SIZE = 300 * 10**6


def step(job: Job) -> None:
    job.load(2 * MS)
    job.upload(MS)
    job.kernels(1000, 12, host=15)
    job.item()


def write(path: Path) -> int:
    job, size, count = Job(), 0, 0
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write(json.dumps(job.content).removesuffix("]}"))
        while size < SIZE:
            job.run(step, steps=1)
            size += file.write("," * bool(size) + json.dumps(job.events)[1:-1])
            count += len(job.events)
            job.events.clear()
        file.write("]}")
    return count


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        events = write(path := Path(folder, "trace.json.gz"))
        command = [sys.executable, "-m", "perfnb", "import", str(path)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The import failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"`perfnb import` of {SIZE / 1e6:.0f} MB, {events:,} events: "
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {peak / 1e9:.2f} GB at most"
    )
