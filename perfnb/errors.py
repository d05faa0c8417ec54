"""The error for a user's mistake, and the checks that word it the same way everywhere."""

from __future__ import annotations

import difflib
import numbers
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any


class PerfnbError(Exception):
    """A mistake in how perfnb was called. The message is one line: the cause, then the remedy."""

    exit_status = 2

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, and still stops "Run All".
        return [f"PerfnbError: {as_typed_here(str(self))}"]


def as_typed_here(message: str) -> str:
    """Messages write a command as for a shell, in backticks. In IPython, make it the magic."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None:
        return message
    message, count = re.subn(r"`perfnb (?=[a-z])", "`%perfnb ", message)
    if count and shell.find_line_magic("perfnb") is None:
        message += f"{'.' * (message[-1] == '`')} Run `%load_ext perfnb` first."
    return message


def explain(interrupt: KeyboardInterrupt, message: str) -> None:
    """Have IPython and the shell command show one line in place of the interrupt's traceback."""
    interrupt._render_traceback_ = lambda: [as_typed_here(message)]  # type: ignore[attr-defined]


def nearest(word: str, known: Iterable[str]) -> str:
    """A " Did you mean ...?" sentence for a misspelt `word`, or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def listed(names: Iterable[str], most: int) -> str:
    every = list(names)
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)


def unreadable(path: object, why: object) -> PerfnbError:
    return PerfnbError(f"Cannot read {path} ({why}); download or copy it again.")


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise PerfnbError(f"{name} is {value!r}; give a whole number of at least {minimum}.")
    return int(value)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    # Types are compared too, because 1 == True.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise PerfnbError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}.")
