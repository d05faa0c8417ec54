"""The arguments of `bench`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import perfnb
from perfnb.commands.arguments import (
    DEVICE,
    DISPLAY,
    NAME,
    PRECISION,
    WHOLE,
    Argument,
    Cell,
    Command,
    Namespace,
    switch,
)
from perfnb.commands.objects import resolve
from perfnb.commands.words import Word


def _suite(word: str, namespace: Namespace) -> Any:
    """A variable counts only if it is a dict: `kernels` is often the imported module."""
    if isinstance(word, Word) or ":" in word or isinstance((namespace or {}).get(word), Mapping):
        return resolve(word, namespace)
    return word


def _time_cell(keywords: dict[str, Any], cell: Cell) -> Any:
    name = keywords.setdefault("name", "cell")
    return perfnb.bench({name: cell}, **keywords)


_BENCH = (
    Argument(
        "suite",
        "SUITE",
        _suite,
        "kernels, memory, overhead, or your dict of callables, whose first is the baseline",
        positional=True,
        required=True,
    ),
    Argument("repeats", "N", WHOLE, "timed rounds per case: 10"),
    DEVICE,
    PRECISION,
    switch("compile", "also time torch.compile: off"),
    NAME,
    DISPLAY,
)

BENCH = Command(
    "time a suite beside stock torch, your own callables, or a cell",
    _BENCH,
    epilog="Give your own dict as {objects}.",
    call_cell=_time_cell,
)
