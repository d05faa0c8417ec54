"""Tells whether the process that was writing a run is still alive."""

from __future__ import annotations

import socket
import time
from functools import cache
from typing import Any

import psutil

STALE_SECONDS = 600
"""A run on another host counts as crashed when it has written nothing for this long."""


@cache
def describe(pid: int) -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": pid, "created": psutil.Process(pid).create_time()}


def alive(owner: dict[str, Any], last_written: float) -> bool:
    if owner["host"] != socket.gethostname():
        return time.time() - last_written < STALE_SECONDS
    try:
        process = psutil.Process(owner["pid"])
        # The start time tells the owner from a later process with its pid. It moves a little when
        # the system clock is set.
        same = abs(process.create_time() - owner["created"]) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
