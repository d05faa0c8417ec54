"""How much memory this process can still take, on the machine and inside its container."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from perfnb.recording.cores import control_groups

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Memory:
    limit_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class _Group:
    """The files of one control group that sets a memory limit."""

    limit: Path
    usage: Path
    reclaimable_key: str

    def read(self) -> Memory | None:
        try:
            limit, usage = int(self.limit.read_text()), int(self.usage.read_text())
            lines = self.limit.with_name("memory.stat").read_text().splitlines()
            # Usage counts the page cache, which the kernel drops before it kills anything.
            reclaimable = int(dict(line.split() for line in lines).get(self.reclaimable_key, 0))
        except (OSError, ValueError):  # no such group, or its limit is "max"
            return None
        return Memory(limit, max(0, min(limit, limit - usage + reclaimable)))


def _groups(root: Path, membership: Path) -> Iterator[_Group]:
    for at in control_groups("memory", root, membership):
        yield _Group(at / "memory.max", at / "memory.current", "inactive_file")
        yield _Group(
            at / "memory.limit_in_bytes", at / "memory.usage_in_bytes", "total_inactive_file"
        )


@cache
def _binding_groups(root: Path, membership: Path) -> tuple[_Group, ...]:
    total = psutil.virtual_memory().total
    return tuple(
        group
        for group in _groups(root, membership)
        if (found := group.read()) and found.limit_bytes < total
    )


def memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> Memory:
    """The tightest of the machine's memory and the control groups' limits (v1 or v2)."""
    machine = psutil.virtual_memory()
    found = [Memory(machine.total, machine.available)]
    found += filter(None, (group.read() for group in _binding_groups(root, membership)))
    return Memory(min(m.limit_bytes for m in found), min(m.available_bytes for m in found))
