"""The arguments of `bench`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import perfnb
from perfnb.api.scripts import script_words
from perfnb.commands import arguments
from perfnb.commands.arguments import WHOLE, Argument, Cell, Command, Namespace, switch, text
from perfnb.commands.objects import resolve
from perfnb.commands.train import SECONDS, STEPS
from perfnb.commands.words import Word


def _suite(word: str, namespace: Namespace) -> Any:
    """Read a suite. A variable counts only if it is a dict, since `kernels` may be a module."""
    if script_words(word):
        return str(word)
    if isinstance(word, Word) or ":" in word or isinstance((namespace or {}).get(word), Mapping):
        return resolve(word, namespace)
    return word


def _path(word: str, namespace: Namespace) -> Any:
    return str(word) if script_words(word) else resolve(word, namespace, path=True)


def _call(keywords: dict[str, Any]) -> Any:
    words = keywords.pop("suite"), keywords.pop("path", None), *keywords.pop("more", ())
    return perfnb.bench(*words, **keywords)


def _bytes(word: str) -> int:
    match = re.fullmatch(r"([\d_.]+) ?(?:([kmg])(i?))?b?", word.lower())
    if match is None:
        raise ValueError(word)
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " "))


def _time_cell(keywords: dict[str, Any], cell: Cell) -> Any:
    name = keywords.setdefault("name", "cell")
    return perfnb.bench({name: cell.run}, **keywords)


_BENCH = (
    Argument(
        "suite",
        "SUITE",
        _suite,
        "kernels, memory, ingest, overhead, your dict of callables, or the baseline script",
        positional=True,
        required=True,
    ),
    Argument(
        "path",
        "PATH",
        _path,
        "the second script, or for ingest a folder of your images or shards: JPEGs made here",
        positional=True,
    ),
    Argument("more", "SCRIPT", text, "further scripts", positional=True, many=True),
    STEPS,
    SECONDS,
    Argument("repeats", "N", WHOLE, "timed rounds per case: 10, or 5 for scripts and ingest"),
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
    "time scripts against each other, your callables, a cell or a suite",
    _BENCH,
    epilog="Put a script and its arguments in quotes. Give your own dict as {objects}.",
    call=_call,
    call_cell=_time_cell,
)
