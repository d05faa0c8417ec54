"""The arguments of `bench`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import perfnb
from perfnb.commands import arguments
from perfnb.commands.arguments import WHOLE, Argument, Cell, Command, Namespace, switch, text
from perfnb.commands.objects import resolve
from perfnb.commands.words import Word


def _suite(word: str, namespace: Namespace) -> Any:
    """Read a suite. A variable counts only if it is a dict, since `kernels` may be a module."""
    if isinstance(word, Word) or ":" in word or isinstance((namespace or {}).get(word), Mapping):
        return resolve(word, namespace)
    return word


def _bytes(word: str) -> int:
    match = re.fullmatch(r"([\d_.]+) ?(?:([kmg])(i?))?b?", word.lower())
    if match is None:
        raise ValueError(word)
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " "))


def _time_cell(keywords: dict[str, Any], cell: Cell) -> Any:
    name = keywords.setdefault("name", "cell")
    return perfnb.bench({name: cell}, **keywords)


_BENCH = (
    Argument(
        "suite",
        "SUITE",
        _suite,
        "kernels, memory, ingest, overhead, or your dict of callables, the baseline first",
        positional=True,
        required=True,
    ),
    Argument(
        "path",
        "PATH",
        arguments.object_or(path=True),
        "for ingest, a folder of your images or shards: JPEGs made here",
        positional=True,
    ),
    Argument("repeats", "N", WHOLE, "timed rounds per case: 10, or for ingest up to 5"),
    arguments.DEVICE,
    arguments.PRECISION,
    switch("compile", "also time torch.compile: off"),
    Argument("epoch_size", "N", WHOLE, "images in an epoch of ingest: 512 and 8192", many=True),
    Argument(
        "consumer",
        "NAME",
        text,
        "nothing (default), or resnet50 to train on what ingest loads",
        choices=("nothing", "resnet50"),
    ),
    Argument(
        "max_bytes",
        "SIZE",
        arguments.number(_bytes, "a size such as 64MB"),
        "the memory budget of ingest, such as 64MB: a quarter of what is available",
    ),
    Argument("ray", "ADDRESS", text, "a running cluster, to time Ray Data in ingest too: none"),
    arguments.NAME,
    arguments.DISPLAY,
)

BENCH = Command(
    "time a suite beside stock torch, your own callables, or a cell",
    _BENCH,
    epilog="Give your own dict as {objects}.",
    call_cell=_time_cell,
)
