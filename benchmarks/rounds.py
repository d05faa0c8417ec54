"""Side-by-side measurement: every candidate once per round, in a shuffled order."""

import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import perfnb

T = TypeVar("T")


def interleaved(candidates: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    results: dict[str, list[T]] = {name: [] for name in candidates}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(candidates), len(candidates)):
            results[name].append(candidates[name]())
    return results


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range over the rounds."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(top: Sequence[float], bottom: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(top, bottom, strict=True)]


def in_fresh_process(*flags: str, env: Mapping[str, str] | None = None) -> perfnb.Run:
    command = [sys.executable, "-m", "perfnb", "train", "--no-display", "--device=cpu", *flags]
    subprocess.run(command, check=True, env=env)
    return perfnb.load("last")
