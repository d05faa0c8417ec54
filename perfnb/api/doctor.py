"""`perfnb.doctor`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from perfnb.api.progress import progress
from perfnb.errors import one_of
from perfnb.records.checkup import FAILED, OUT_OF_TIME, SKIPPED, Checkup, Row
from perfnb.records.environment import describe_machine
from perfnb.trials.interleaving import Report

_CHILD = [sys.executable, "-m", "perfnb.checkup"]
_SECONDS = 150.0
"""The rest of three minutes is for importing torch, and for the table."""
_PACKAGES = ("numba-cuda", "triton", "ipython", "ipywidgets", "bokeh")


def doctor(*, display: bool = True) -> Checkup:
    """Check that perfnb computes and measures rightly on this machine, in under three minutes.

    It stores nothing. The result's `passed` is False if a check failed, and its `table` says which.

    Args:
        display: Show progress, and then print the versions and the table.
    """
    one_of("display", display, (False, True))
    with progress("doctor", display) as report:
        rows = _in_another_process(time.perf_counter() + _SECONDS, report)
    result = Checkup(_versions(), sorted(rows, key=lambda row: row.check.partition(":")[0]))
    if display:
        from perfnb.views.checkup import print_checkup

        print_checkup(result)
    return result


def _in_another_process(deadline: float, report: Report) -> list[Row]:
    """It has a store of its own, can be stopped in mid-compile, and crashes without the user's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        env = {k: v for k, v in os.environ.items() if k != "TORCHELASTIC_RUN_ID"}
        env["PERFNB_HOME"] = str(Path(folder, "store"))
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # this same perfnb
        with log.open("w") as output:
            child = subprocess.Popen(
                [*_CHILD, str(results)],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            while child.poll() is None and time.perf_counter() < deadline:
                rows, to_come = _read(results)
                report(len(rows) / max(1, len(rows + to_come)), [*to_come, "starting"][0])
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.5)
            status = child.poll()
        finally:
            child.kill()
            child.wait()
        rows, to_come = _read(results)
        last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
    if not rows and not to_come:
        to_come = ["starting the checks"]
    why = OUT_OF_TIME
    if status is not None and to_come:
        rows.append(Row(to_come.pop(0), FAILED, 0, f"ended with status {status}: {last_words}"))
        why = "the check before it crashed"
    return rows + [Row(name, SKIPPED, 0, why) for name in to_come]


def _read(results: Path) -> tuple[list[Any], list[str]]:
    """The rows so far, and the names of the checks that are still to come."""
    names, *rows = list(map(json.loads, results.read_text().split("\n")[:-1])) or [[]]
    return [Row(**row) for row in rows], names[len(rows) :]


def _versions() -> dict[str, Any]:
    found = describe_machine()
    del found["git_commit"]  # it is that of the user's project
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    found["gpu"] = "Apple MPS" if torch.backends.mps.is_available() else "none"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        found["gpu"] = f"{torch.cuda.get_device_name()}, capability {major}.{minor}"
        found["cuda"] = torch.version.cuda or f"ROCm {torch.version.hip}"
        found["cudnn"] = torch.backends.cudnn.version()
    return found
