"""Remembers the outcome of each trial, so that a seeded run takes the same path every time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import torch

from perfnb.kernels import usage
from perfnb.records.environment import describe_platform


class Choice(NamedTuple):
    use: bool
    why: str


_known: dict[tuple[Any, ...], Choice] = {}


def folder() -> Path:
    root = os.environ.get("PERFNB_CACHE") or platformdirs.user_cache_dir("perfnb")
    return Path(root).expanduser() / "choices"


def choose(question: tuple[Any, ...], device: torch.device, trial: Callable[[], Choice]) -> Choice:
    """The answer for this machine and thread count. `trial` runs only if there is none yet."""
    key = (question, device, torch.get_num_threads())
    if key not in _known:
        with usage.setting_up("Trying kernels against torch"):
            _known[key] = _from_disk_or(trial, repr((question, _hardware(device), key[2])))
    return _known[key]


@cache
def _hardware(device: torch.device) -> tuple[Any, ...]:
    machine = describe_platform()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else machine["cpu"]
    return name, machine["perfnb"], machine["torch"], machine["numba"]


def _from_disk_or(trial: Callable[[], Choice], question: str) -> Choice:
    path = folder() / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"
    if remembered := _read(path):
        return remembered
    choice = trial()
    # Where nothing can be written, the choice holds for this process only.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if remembered := _read(path):  # another process was quicker
            return remembered
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        draft.write_text(json.dumps({"question": question, **choice._asdict()}))
        draft.replace(path)
    return choice


def _read(path: Path) -> Choice | None:
    try:
        found = json.loads(path.read_text())
        return Choice(found["use"] is True, str(found["why"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None
