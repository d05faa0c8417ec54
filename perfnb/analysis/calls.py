"""How the user called `train` or `tune`, so that a hint can repeat the call with other options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

from perfnb.options import JobOptions, as_flags, as_keywords

_POSITIONAL = ("model", "data")


class Call(TypedDict):
    """A run keeps this in `config["call"]`, unless one of its objects has no name."""

    program: str
    """Such as `%perfnb` or `perfnb`; empty for a call from Python."""
    arguments: dict[str, str]
    """By keyword: a command's word with its quotes, or Python source."""


def with_changes(given: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `changes`, with `plain` turned off if it would refuse or override one of them."""
    clashes = given.get("plain") and any(map(changes.get, ("prefetch", "kernels", "cache")))
    return {"plain": False, **changes} if clashes else dict(changes)


def train_line(call: Call, changes: Mapping[str, Any]) -> str:
    """Return the call as one of `train`, in its own form, with `changes` to its options."""
    program, changes = call["program"], with_changes(call["arguments"], changes)
    given = {key: word for key, word in call["arguments"].items() if key not in changes}
    if "data" in given:
        given.setdefault("model", str(JobOptions.model) if program else repr(JobOptions.model))
    words = [given.pop(key) for key in _POSITIONAL if key in given]
    if program:
        words += [f"--{key.replace('_', '-')} {word}" for key, word in given.items()]
        return " ".join(filter(None, [program, "train", *words, as_flags(changes)]))
    words += [f"{key}={source}" for key, source in given.items()]
    return f"perfnb.train({', '.join(filter(None, [*words, as_keywords(changes)]))})"
