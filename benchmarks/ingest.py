"""`perfnb.images` against a DataLoader and against decoding alone, and how its memory grows."""

import itertools
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg

from benchmarks.rounds import interleaved, ratios, spread
from perfnb.recording.cores import available_cores
from perfnb.suites.ingest import samples
from perfnb.suites.ingest.contenders import Setup
from perfnb.suites.ingest.plan import file_sizes
from perfnb.suites.ingest.suite import worker_counts

ROUNDS = {512: 21, 8192: 3}

PEAK = """
import sys, perfnb
for _ in perfnb.images(sys.argv[1], batch_size=32, seed=0):
    pass
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def made(count: int) -> list[samples.Sample]:
    """Bytes after its end make each JPEG unique, or Parquet would store the repeats once."""
    repeated = itertools.islice(itertools.cycle(samples.made_samples()), count)
    return [(data + b"%d" % n, label) for n, (data, label) in enumerate(repeated)]


def write(folder: Path, count: int, per_file: int, group: int | None = None) -> str:
    """With `group`, as Parquet with that many rows in a row group."""
    folder.mkdir()
    if group is None:
        samples.write(made(count), per_file, folder)
        return str(folder)
    table = pa.Table.from_pylist([{"image": {"bytes": d}, "label": n} for d, n in made(count)])
    for at in range(0, count, per_file):
        part = table.slice(at, per_file)
        pq.write_table(part, folder / f"train-{at:06}.parquet", row_group_size=group)
    return str(folder)


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def decode_alone(images: list[bytes]) -> None:
    """From memory, on every core, with no crop."""
    cores = available_cores()
    with ThreadPoolExecutor(cores) as pool:
        shares = (map(simplejpeg.decode_jpeg, images[at::cores]) for at in range(cores))
        drain(pool.map(drain, shares))


def epoch_of(setup: Setup) -> Callable[[], float]:
    batches = setup.batches(setup.images())
    drain(batches)
    return partial(timed, partial(drain, batches))


def best_workers(path: str) -> int:
    sides = {str(n): epoch_of(Setup(path, 512, stock_workers=n)) for n in worker_counts()}
    times = interleaved(sides, 3)
    return int(min(times, key=lambda name: median(times[name])))


def speed(count: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        paths = {f"{n:,} a file": write(Path(root, str(n)), count, n) for n in file_sizes(count)}
        paths["Parquet"] = write(Path(root, "parquet"), count, count, 100)
        workers = best_workers(paths["1 a file"])
        sides = {
            "stock": epoch_of(Setup(paths["1 a file"], count, stock_workers=workers)),
            "alone": partial(timed, partial(decode_alone, [data for data, _ in made(count)])),
            **{name: epoch_of(Setup(path, count)) for name, path in paths.items()},
        }
        times = interleaved(sides, ROUNDS[count])
    rates = {name: count / median(seconds) for name, seconds in times.items()}
    best = max(paths, key=rates.__getitem__)
    print(
        f"{count:,} images an epoch: DataLoader with {workers} workers {rates['stock']:,.0f}/s, "
        f"decoding alone {rates['alone']:,.0f}/s"
    )
    for name in paths:
        stock, alone, fastest = (ratios(times[s], times[name]) for s in ("stock", "alone", best))
        print(
            f"  {name}: {rates[name]:,.0f}/s, against the DataLoader {spread(stock)}, "
            f"of decoding alone {spread(alone, '.0%')}, of the best {spread(fastest, '.0%')}",
            flush=True,
        )


def peak(count: int, per_file: int, group: int | None = None) -> float:
    """The whole process's, in MB, over one epoch."""
    with tempfile.TemporaryDirectory() as root:
        path = write(Path(root, "set"), count, per_file, group)
        return int(subprocess.check_output([sys.executable, "-c", PEAK, path])) * 1024 / 1e6


def memory() -> None:
    peak(32, 1)  # which may compile
    for name, steps in {
        "files, 1,000 and 10,000": [(1000, 1), (10_000, 1)],
        "tar: one shard of 1,000, ten, and one of 10,000": [
            (1000, 1000),
            (10_000, 1000),
            (10_000, 10_000),
        ],
        "Parquet in row groups of 100, the same": [
            (1000, 1000, 100),
            (10_000, 1000, 100),
            (10_000, 10_000, 100),
        ],
        "Parquet in one row group of 1,000, 3,000 and 10,000": [
            (n, n, n) for n in (1000, 3000, 10_000)
        ],
    }.items():
        peaks = [peak(*step) for step in steps]
        print(f"{name}:", ", ".join(f"{p:.0f} MB ({p / peaks[0]:.2f}×)" for p in peaks), flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for count in ROUNDS:
        speed(count)
    memory()
