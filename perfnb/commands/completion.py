"""Tab completion for the magic. It reads the grammar, and never runs the user's code."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from perfnb.commands.arguments import Argument, Command, ObjectReader, TruthReader
from perfnb.commands.forms import first_positional, form_for
from perfnb.commands.grammar import COMMANDS
from perfnb.commands.words import quoted
from perfnb.errors import PerfnbError

Offer = tuple[str, str]
"""A word, and what kind of thing it is."""

_MAGIC = re.compile(r"\s*(?:[\w.,\s\[\]]+=\s*)?(%%?)perfnb\s")
_WORD = re.compile(r"""(?:'[^']*'?|"[^"]*"?|\{[^{}]*\}?|[^\s'"])+""")
_QUOTED = re.compile(r"""'([^']*)'?|"([^"]*)"?""")
_LISTED = re.compile(r"([a-z]\w*)(?: \(default\))?(?:,? or |, |$)")
_PATHS = ("PATH", "DIR", "FILE", "SCRIPT")
_MAX_PATHS = 500


def complete(line: str, namespace: Mapping[str, Any]) -> tuple[str, list[Offer]]:
    """Given the line up to the cursor, return the text to replace and the completions for it."""
    magic = _MAGIC.match(line)
    if magic is None:
        return "", []
    found = list(_WORD.finditer(line, magic.end()))
    typed = found.pop()[0] if found and found[-1].end() == len(line) else ""
    words = [word[0] for word in found]
    if joined := re.fullmatch(r"(--[\w-]+)=(.*)", typed):
        words, typed = [*words, joined[1]], joined[2]
    if any(word[:1] == "#" for word in (*words, typed)):
        return typed, []
    start = _QUOTED.sub(lambda piece: piece[1] or piece[2] or "", typed)
    offers = _offers(words, start, namespace, is_cell=magic[1] == "%%")
    fitting = {word: kind for word, kind in offers if word.startswith(start)}
    return typed, [(w if k == "instance" else quoted(w, typed), k) for w, k in fitting.items()]


def _offers(
    words: list[str], start: str, namespace: Mapping[str, Any], is_cell: bool
) -> Iterator[Offer]:
    if not words or words == ["help"]:
        fitting = (n for n, c in COMMANDS.items() if (c.on_code or c).call_cell or not is_cell)
        yield from ((name, "command") for name in fitting)
        return
    if (command := COMMANDS.get(words[0])) is None:
        return
    command = form_for(command, words[1:], namespace, is_cell)
    may_be_script = words[0] == "bench"
    if command.on_code is not None and first_positional(command, words[1:]) is None:
        more = [a for flag, a in command.on_code.flags.items() if flag not in command.flags]
        command, may_be_script = replace(command, arguments=(*command.arguments, *more)), True
    flag, positional, given = _position(command, words[1:])
    if flag is not None and not flag.switch:
        yield from _values(command, flag, start, namespace)
        return
    if positional is not None and positional.rest and positional in given:
        yield from _paths(start)  # the script's own arguments
        return
    if start[:1] != "-":
        if flag is not None:
            yield from _values(command, flag, start, namespace)
        if positional is not None and not is_cell:
            yield from _values(command, positional, start, namespace)
            if may_be_script:
                yield from (path for path in _paths(start) if path[0].endswith((".py", "/")))
            return
    for argument in command.arguments:
        if not argument.positional and (argument.many or argument not in given):
            yield argument.flag, "flag"
            if argument.negatable and start.startswith("--n"):
                yield f"--no-{argument.flag[2:]}", "flag"
    yield "--help", "flag"


def _position(
    command: Command, words: list[str]
) -> tuple[Argument | None, Argument | None, list[Argument]]:
    """Return the flag that awaits a value, the next positional, and the arguments given so far."""
    flags = command.flags
    positionals = [a for a in command.arguments if a.positional]
    flag: Argument | None = None
    given = []
    for word in words:
        awaiting, flag = flag, None
        if awaiting is not None and awaiting.takes(word):
            continue
        if word[:2] == "--":
            flag = flags.get(word)
            if named := flag or flags.get(word.partition("=")[0].replace("--no-", "--")):
                given.append(named)
        elif positionals:
            given.append(positionals[0] if positionals[0].many else positionals.pop(0))
            if given[-1].rest:
                break
    return flag, next(iter(positionals), None), given


def _values(
    command: Command, argument: Argument, start: str, namespace: Mapping[str, Any]
) -> Iterator[Offer]:
    read: Any = argument.read
    choices = [*argument.choices, *(w for w in argument.metavar.split("|") if w.islower())]
    if isinstance(read, TruthReader):
        choices, read = [*read.words, *(choices or ["off"])], read.other
    is_object = isinstance(read, ObjectReader)
    fits = _FITS.get(argument.keyword, _is_any if is_object else None)
    if fits is not None:
        yield from ((name, "instance") for name in _variables(namespace, fits))
    choices = [*read.built_in, *choices] if is_object else choices or _listed(argument.help)
    listed = start.split(",")[:-1] if argument.metavar == "A,B" else []
    yield from ((",".join([*listed, c]), "keyword") for c in choices if c not in listed)
    if argument.keyword == "sweep":
        flags = (a.flag[2:] for a in command.arguments[: command.arguments.index(argument)])
        yield from ((f"{flag}=", "flag") for flag in flags)
    if argument.metavar == "REF":
        yield from _runs(start, namespace)
    if argument.metavar in _PATHS or (is_object and read.path):
        yield from _paths(start)


def _listed(help: str) -> list[str]:
    """Return the choices that a help text opens with, as in `auto (default), step or epoch`."""
    words, at = list[str](), 0
    while listed := _LISTED.match(help, at):
        words, at = [*words, listed[1]], listed.end()
    return words if len(words) > 1 else []


def _variables(namespace: Mapping[str, Any], fits: Callable[[type], bool]) -> list[str]:
    named = [(n, value) for n, value in list(namespace.items()) if isinstance(n, str)]
    return sorted(name for name, value in named if name[:1] != "_" and fits(type(value)))


def _is_a(kind: type, *names: str) -> bool:
    """Check the base classes by name, so that Tab never waits for torch to load."""
    return any(base.__name__ in names for base in kind.__mro__)


def _has(kind: type, *methods: str) -> bool:
    return any(method in vars(base) for base in kind.__mro__ for method in methods)


def _is_any(kind: type) -> bool:
    return not _is_a(kind, "module", "type")


def _is_data(kind: type) -> bool:
    others = "Module", "Tensor", "ndarray", "str", "bytes", "dict"
    is_collection = _has(kind, "__iter__", "__getitem__") and not _is_a(kind, *others)
    return is_collection or _is_a(kind, "Path")


_FUNCTIONS = "function", "partial", "method"
_FITS: dict[str, Callable[[type], bool]] = {
    "model": lambda kind: _is_a(kind, "Module") and not _is_a(kind, "_Loss"),
    "optimizer": lambda kind: _is_a(kind, "Optimizer", *_FUNCTIONS),
    "scheduler": lambda kind: _is_a(kind, "LRScheduler", *_FUNCTIONS),
    **dict.fromkeys(("data", "val"), _is_data),
    **dict.fromkeys(("loss", "step"), lambda kind: _has(kind, "__call__") and _is_any(kind)),
    **dict.fromkeys(("suite", "sweep", "directions"), lambda kind: _is_a(kind, "dict")),
}


def _runs(start: str, namespace: Mapping[str, Any]) -> Iterator[Offer]:
    from perfnb.records import store  # pyarrow would slow %load_ext down

    try:
        headers = store.scan()[0]
    except PerfnbError:
        headers = []
    yield from [("last", "keyword")] * bool(headers)
    yield from ((header["name"], "run") for header in headers)
    results = _variables(namespace, lambda kind: _is_a(kind, "Run", "Comparison", "Tuning"))
    yield from ((f"{{{name}}}", "instance") for name in results)
    yield from ((header["id"], "run") for header in headers if start)


def _paths(start: str) -> list[Offer]:
    name = os.path.basename(start)
    folder = start.removesuffix(name)
    try:
        with os.scandir(os.path.expanduser(folder) or ".") as entries:
            found = [e for e in entries if e.name.startswith(name) and (name or e.name[0] != ".")]
        found = sorted(found, key=lambda entry: entry.name)[:_MAX_PATHS]
        return [(folder + entry.name + "/" * entry.is_dir(), "path") for entry in found]
    except (OSError, ValueError):
        return []
