"""Tells a command's two forms apart: on a cell or a script, and on a model and its data."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence

from perfnb.commands.arguments import Command
from perfnb.commands.words import Word
from perfnb.options import MODELS


def first_positional(command: Command, words: Sequence[str]) -> int | None:
    """Return where the first word is that is neither a flag of either form nor a flag's value."""
    flags = command.flags | (command.on_code.flags if command.on_code else {})
    for at, word in enumerate(words):
        before = flags.get(words[at - 1]) if at else None
        if word == "--":
            return at + 1 if at + 1 < len(words) else None
        is_value = before is not None and before.takes(word)
        if word[:1] != "-" and not is_value:
            return at
    return None


def form_for(
    command: Command, words: Sequence[str], variables: Container[str], is_cell: bool
) -> Command:
    if command.on_code is None:
        return command
    at = first_positional(command, words)
    names_script = at is not None and _is_script(words[at], variables)
    return command.on_code if is_cell or names_script else command


def _is_script(word: str, variables: Container[str]) -> bool:
    if isinstance(word, Word):
        return isinstance(word.value, os.PathLike)
    if word in variables or word in MODELS:
        return False
    suffix = os.path.splitext(word)[1]
    return suffix == ".py" or (
        not suffix and "\0" not in word and os.path.isfile(os.path.expanduser(word))
    )
