"""Runs the checks, and writes their names and then each row to a file, as JSON lines."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict

import torch

from perfnb.checkup import kernels, loading, profiling, speedups
from perfnb.records.checkup import Check, Skip, run_check


def _no_gpu() -> None:
    raise Skip("torch sees no CUDA GPU")


def checks() -> dict[str, Check]:
    """The quick ones come first, in case time runs out."""
    cpu = torch.device("cpu")
    found = loading.checks(cpu) | profiling.checks(cpu)
    if torch.backends.mps.is_available():
        found["mps: train"] = speedups.train_on_mps
    if not torch.cuda.is_available():
        return (
            found
            | kernels.checks(cpu)
            | {"cuda: kernels, loading, profiling and speed-ups": _no_gpu}
        )
    gpu = torch.device("cuda", torch.cuda.current_device())
    found |= loading.checks(gpu) | profiling.checks(gpu) | speedups.checks(gpu)
    return found | kernels.checks(gpu) | kernels.checks(cpu) | speedups.compiled_checks(gpu)


def main(path: str) -> None:
    planned = checks()
    with open(path, "w", buffering=1) as file:
        print(json.dumps(list(planned)), file=file)
        for name, check in planned.items():
            print(json.dumps(asdict(run_check(name, check))), file=file)


if __name__ == "__main__":
    main(sys.argv[1])
