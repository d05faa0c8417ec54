"""Guesses what a command that does not parse was meant to be."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from perfnb.commands.arguments import TRUTH, Command

Repair = tuple[str, list[str]]
"""The cause of the mistake, and the words without it."""


def repairs(command: Command, words: list[str]) -> Iterator[Repair]:
    """Yield the likeliest first. The caller keeps the first whose words parse."""
    flags = command.flags | (command.on_code.flags if command.on_code else {})

    def replaced(start: int, stop: int, *new: str) -> list[str]:
        return [*words[:start], *new, *words[stop:]]

    for at, word in enumerate(words):
        before = flags.get(words[at - 1]) if at else None
        key, equals, value = word.partition("=")
        if before is None and equals and (flag := "--" + key.replace("_", "-")) in flags:
            yield f"An option is written as a flag, {flag}", replaced(at, at + 1, flag, value)
        if before is None:
            continue
        if before.switch:
            choices = (*TRUTH, *getattr(before.read, "words", ()))
            for choice in difflib.get_close_matches(word.lower(), choices, n=1):
                if choice != word.lower():
                    cause = f"{before.flag} takes on or off, not {word!r}"
                    yield cause, replaced(at, at + 1, choice)
            continue
        stop = at + 1
        while stop < len(words) and (words[stop - 1][-1:] in ",=" or words[stop][:1] in ",="):
            stop += 1
        cause = f"A space ends the value of {before.flag}"
        if stop > at + 1:
            yield cause, replaced(at, stop, "".join(words[at:stop]))
        loose = _until_a_flag(words[at:])
        for count in range(2, len(loose) + 1):
            if before.metavar == "FLAG=A,B":
                joined = f"{word}{',' if equals else '='}{','.join(loose[1:count])}"
            elif before.metavar == "A,B":
                joined = ",".join(loose[:count])
            elif before.keyword == "name":
                joined = " ".join(loose[:count])
            else:
                break
            yield cause, replaced(at, at + count, joined)
    if any(argument.keyword == "ref" for argument in command.arguments):
        loose = _until_a_flag(words)
        for count in range(2, len(loose) + 1):
            cause = "It takes one run, and a name with spaces needs quotes"
            yield cause, replaced(0, count, " ".join(loose[:count]))


def _until_a_flag(words: list[str]) -> list[str]:
    return words[: next((at for at, word in enumerate(words) if word[:2] == "--"), len(words))]
