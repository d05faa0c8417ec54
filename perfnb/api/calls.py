"""Works out how `train` or `tune` was called, with the user's own names."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import Any

from perfnb.analysis.calls import Call
from perfnb.options import Options, described

typed: ContextVar[Call | None] = ContextVar("typed", default=None)
"""The command that is running, if every word of it can be typed again."""


def as_config(options: Options) -> dict[str, Call]:
    """Return the entry for a run's config, which is none if an object has no name."""
    if command := typed.get():
        return {"call": command}
    usual = Options()
    values = {key: getattr(options, key) for key in described(Options)}
    arguments = {
        key: _source(value)
        for key, value in values.items()
        if type(value) is not type(default := getattr(usual, key)) or value != default
    }
    return {"call": Call(program="", arguments=arguments)} if all(arguments.values()) else {}


def _source(value: Any) -> str:
    import torch

    from perfnb.speedups.target import variable_of

    if isinstance(value, os.PathLike | torch.device):
        value = str(value)
    is_directions = type(value) is dict and all(type(v) is str for v in value.values())
    if is_directions or type(value) in (str, int, float, bool, type(None)):
        return repr(value)
    return variable_of(value) or ""
