"""The arguments of `compare`."""

from __future__ import annotations

from typing import Any

import perfnb
from perfnb.commands.arguments import Argument, Command, Namespace, switch
from perfnb.commands.words import Word


def _value(word: str, _: Namespace) -> Any:
    return word.value if isinstance(word, Word) else word


def _call(keywords: dict[str, Any]) -> Any:
    return perfnb.compare(*keywords.pop("refs", ()), **keywords)


_COMPARE = (
    Argument(
        "refs",
        "REF",
        _value,
        "the baseline, then the others: a name (all its finished runs), an id, 'last', or several "
        "joined by commas; none to pick from a table",
        positional=True,
        many=True,
    ),
    Argument("margin", "SHARE", _value, "a difference within this is equivalent: 2%"),
    Argument("fail_if_slower", "SHARE", _value, "fail unless shown to be within this, such as 5%"),
    Argument("html", "PATH", _value, "also write the view as one offline file"),
    switch("display", "show the comparison: on"),
)

COMPARE = Command("compare runs, with an interval and a verdict for each", _COMPARE, call=_call)
