"""How many cores this process may use, on the machine and inside its container."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cores(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The tightest of the affinity mask and the control groups' quotas (v1 or v2)."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [allowed or 1]
    for folder in control_groups("cpu", root, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            except (OSError, ValueError):  # the other version's files, or a quota of "max"
                continue
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas)


def physical_cores() -> int:
    """The available cores, not counting hyper-threads."""
    usable = available_cores()
    return min(usable, psutil.cpu_count(logical=False) or usable)


def control_groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """The folders whose limits for `controller` may bind this process."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        if not controllers or controller in controllers.split(","):
            # A limit may sit on any ancestor, and a container often mounts its group as the root.
            for part in (own, *own.parents):
                yield root / (controller if controllers else "") / part
