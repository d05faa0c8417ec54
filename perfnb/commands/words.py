"""Splits a magic's line into words, and fills in `{expression}` and `$name`.

`shlex` would eat the backslashes of a Windows path, IPython's splitter breaks `--name="a b"`, and
IPython's own expansion leaves a misspelt variable in place without a word.
"""

from __future__ import annotations

import numbers
import os
import re
import shlex
import subprocess
from typing import Any

from perfnb.errors import PerfnbError, nearest

_FIELD = r"\{(?!\{)[^{}]*\}"
_PIECE = re.compile(rf"""'[^']*'|"[^"]*"|(?:{_FIELD}|[^\s'"])+""")
_EXPANSION = re.compile(rf"\{{\{{|\}}\}}|\$\$|\$?{_FIELD}|\$[^\W\d]\w*")
_FLAG_BEFORE_FIELD = re.compile(rf"(--[\w-]+)=(?=(?:{_FIELD}|\$\w+)(?:\s|$))")
_LITERAL = "put the text in single quotes to keep it as it is"


class Word(str):
    """A word that is one whole expansion, such as `{models[0]}`, and so also carries its value."""

    value: Any
    source: str


def split(line: str, namespace: dict[str, Any]) -> list[str]:
    """Quotes group, single quotes also turn expansion off, and a leading `#` starts a comment."""
    words, at = [], 0
    while at < len(line) and line[at] != "#":
        if line[at].isspace():
            at += 1
            continue
        if flag := _FLAG_BEFORE_FIELD.match(line, at):  # as two words, so the value stays an object
            words.append(flag[1])
            at = flag.end()
        pieces = []
        while at < len(line) and not line[at].isspace():
            match = _PIECE.match(line, at)
            if match is None:
                raise PerfnbError(f"The quote in {line[at:]} is not closed; close it, or quote it.")
            pieces.append(_expand(match[0], namespace))
            at = match.end()
        words.append(pieces[0] if len(pieces) == 1 else "".join(pieces))
    return words


def quoted(word: str, typed: str = "") -> str:
    """Quote a word so that `split` reads it back unchanged, with the quote that `typed` opens."""
    is_plain = not re.search(r"""[{}$"]""", word)
    if is_plain and typed[:1] == '"':
        return f'"{word}"'
    if is_plain and typed[:1] != "'" and not re.search(r"^#|^$|[\s']", word):
        return word
    return "'" + word.replace("'", "'\"'\"'") + "'"


def retyped(word: str, program: str) -> str:
    """Return a word as it can be typed again after `program`, in a notebook or in a shell."""
    if isinstance(word, Word):
        return str(word) if isinstance(word.value, numbers.Number) else word.source
    if program[0] == "%":
        return quoted(word)
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def _expand(piece: str, namespace: dict[str, Any]) -> str:
    if piece[0] == "'":
        return piece[1:-1]
    text = piece[1:-1] if piece[0] == '"' else piece
    if _EXPANSION.fullmatch(text):
        value = _value(text, namespace)
        if isinstance(value, str):
            return value
        word = Word(value)
        word.value, word.source = value, text
        return word
    return _EXPANSION.sub(lambda match: str(_value(match[0], namespace)), text)


def _value(field: str, namespace: dict[str, Any]) -> Any:
    if field in ("{{", "}}", "$$"):
        return field[0]
    source = field.removeprefix("$").strip("{}").strip()
    if field[0] == "$" and source not in namespace and source in os.environ:
        return os.environ[source]
    try:
        try:
            code = compile(source, "<perfnb>", "eval")
        except SyntaxError:  # a dict, or a value with a format, as in {lr:.0e}
            if source[:1] in "\"'" and field[0] == "{":
                return eval(field, namespace)
            code = compile(f'f"""{{{source}}}"""', "<perfnb>", "eval")
    except SyntaxError:
        raise PerfnbError(f"{field} is not a Python expression; {_LITERAL}.") from None
    try:
        return eval(code, namespace)
    except NameError as error:
        name = error.name or source
        raise PerfnbError(
            f"There is no variable {name!r} for {field}; define it, or {_LITERAL}."
            + nearest(name, namespace)
        ) from None
