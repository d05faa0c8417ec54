"""How often `bench` calls a callable different from itself, and finds one that is 10% slower.

`python -m benchmarks.verdicts [same | slower] [COUNT]` runs one half.
"""

import sys
import timeit
from collections import Counter
from collections.abc import Callable

import torch

import perfnb
from benchmarks.rounds import spread

COMPARISONS = 100
SQUARE = torch.rand(160, 160)


def job(products: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(products):
            SQUARE @ SQUARE

    return run


def compare(half: str, count: int = COMPARISONS) -> None:
    """The job is real work on torch's threads, so it feels whatever else the machine does."""
    each = min(timeit.repeat(job(100), number=1, repeat=30)) / 100
    tenth = round(0.001 / each)
    old = job(10 * tenth)
    new = old if half == "same" else job(11 * tenth)
    results = [perfnb.bench({"old": old, "new": new}, display=False) for _ in range(count)]
    rows = [result.table.loc["new"] for result in results]
    milliseconds = [result.cases["median"].iloc[0] * 1e3 for result in results]
    truth = 1 if half == "same" else 1 / 1.1
    print(
        f"{half}: {dict(Counter(row.verdict for row in rows))}; the job took "
        f"{spread(milliseconds, '.1f')} ms; speed-up {spread([r.speedup for r in rows], '.3f')}; "
        f"{sum(row.low <= truth <= row.high for row in rows)} intervals hold {truth:.3f}",
        flush=True,
    )


def main() -> None:
    compare("same")
    compare("slower")


if __name__ == "__main__":
    compare(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else main()
