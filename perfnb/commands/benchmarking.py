"""The arguments of `bench`."""

from __future__ import annotations

from perfnb.commands.arguments import (
    DEVICE,
    DISPLAY,
    NAME,
    PRECISION,
    WHOLE,
    Argument,
    Command,
    switch,
    text,
)

_BENCH = (
    Argument("suite", "SUITE", text, "kernels or memory", positional=True, required=True),
    Argument("repeats", "N", WHOLE, "timed rounds per case: 10"),
    DEVICE,
    PRECISION,
    switch("compile", "also time torch.compile: off"),
    NAME,
    DISPLAY,
)

BENCH = Command("time the kernels or the memory cache beside stock torch", _BENCH)
