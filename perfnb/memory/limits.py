"""How much memory this process can still take, on the machine and inside its container."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from perfnb.errors import PerfnbError
from perfnb.recording.cores import control_groups

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_V2 = "memory.max", "memory.current", "inactive_file"


@dataclass(frozen=True)
class Memory:
    limit_bytes: int
    available_bytes: int


def _read(group: Path, limit_file: str, usage_file: str, reclaimable_key: str) -> Memory | None:
    try:
        limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
        lines = (group / "memory.stat").read_text().splitlines()
        # Usage counts the page cache, which the kernel drops before it kills anything.
        reclaimable = int(dict(line.split() for line in lines).get(reclaimable_key, 0))
    except (OSError, ValueError):  # no such group, or its limit is "max"
        return None
    return Memory(limit, max(0, min(limit, limit - usage + reclaimable)))


@cache
def _limited(root: Path, membership: Path) -> list[tuple[Path, str, str, str]]:
    """Return the control groups with a limit below the machine's memory, and their file names."""
    total, groups = psutil.virtual_memory().total, control_groups("memory", root, membership)
    places = ((group, *names) for group in groups for names in (_V2, _V1))
    return [place for place in places if (found := _read(*place)) and found.limit_bytes < total]


def memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> Memory:
    """The tightest of the machine's memory and the control groups' limits (v1 or v2)."""
    machine = psutil.virtual_memory()
    found = [Memory(machine.total, machine.available)]
    found += filter(None, (_read(*place) for place in _limited(root, membership)))
    return Memory(min(m.limit_bytes for m in found), min(m.available_bytes for m in found))


def check_room(what: str, nbytes: int, remedy: str) -> None:
    if nbytes > (available := memory().available_bytes) / 2:
        raise PerfnbError(
            f"{what} would take {nbytes / 1e9:.1f} GB, over half of the {available / 1e9:.1f} GB "
            f"available; {remedy}."
        )
