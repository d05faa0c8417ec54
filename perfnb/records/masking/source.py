"""Secrets in Python source, and in messages that quote it.

The text is scanned, not parsed, since it may be part of a statement or cut short. A string literal
is masked whole if it is given to a secret's name or to a login, or looks like a password. Otherwise
only the secrets inside it are masked.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from perfnb.records.masking.text import (
    EVERYDAY,
    MASK,
    holds_nothing,
    is_secret_name,
    mask_plain,
    mask_shapes,
)

_TOKEN = re.compile(
    r"""(?P<opening>(?<![\w\\])(?i:[rbfut]{0,2})(?P<quote>(?P<triple>'''|\"\"\")|['"]))
        (?P<content>(?:\\[\s\S]|(?!(?P=quote))(?(triple)[\s\S]|.))*+)
        (?P<closing>(?P=quote)?)
    | (?P<comment>(?<![ \t])[ \t]*+\#.*) | (?P<name>\w+) | \\\n | [=!<>:]= | [][(){},:;=\n]""",
    re.VERBOSE,
)
_LOGIN = re.compile(
    r"(?i)log_?[io]n(?![a-z])|sign_?in|auth(?!or)|^connect|(client|session|connection)$|^ftp"
)
_LOOKUP = re.compile(r"get(env)?|pop|setdefault|getpass|input|open")
_PLACE = re.compile(r".{,3}|\w+://.*|[\w./~-]+\.(db|sqlite3?|json|ya?ml|txt|pt)")
# Digits with symbols, digits in place of letters, or a word that gives it away.
_PASSWORD = re.compile(
    r"(?=[^\s{}]{8,}$)(?:"
    r"(?=.*[a-zA-Z]{2})(?=.*\d)(?!.*[\\/]).*[!@$^&].*"
    r"|(?=(?:.*?[a-zA-Z]){5})(?:[a-zA-Z]{0,5}\d++(?=[a-wyzA-Z])){2}[a-zA-Z]++\d*+[a-zA-Z\d]*"
    r"|(?i:[\w-]*(?:secret|passw(?:or)?d)[\w-]*))"
)


@dataclass
class _Bracket:
    """What is known inside one pair of brackets, or outside all of them."""

    kind: str = ""
    callee: str = ""
    in_secret: bool = False
    """Whether the whole bracket is part of a secret's value."""
    position: int = 0
    names: list[str] = field(default_factory=list)
    """This and the next two fields describe the current argument or statement."""
    is_assigned: bool = False
    is_secret: bool = False

    def next_item(self, is_secret: bool = False) -> None:
        self.position += 1
        self.names, self.is_assigned, self.is_secret = [], False, is_secret

    def hides(self, content: str, is_dict_key: bool) -> bool:
        is_lookup = self.position == 0 and _LOOKUP.fullmatch(self.callee)
        if is_dict_key or is_lookup or (self.kind == "[" and self.callee):
            return False
        if self.in_secret or self.is_secret:
            return True
        if not self.is_assigned and (_LOGIN.search(self.callee) or is_secret_name(self.callee)):
            return not _PLACE.fullmatch(content)
        return len(content) < 200 and content[:1] != "-" and bool(_PASSWORD.fullmatch(content))


class _Scanner:
    """A callback for `_TOKEN.sub` that returns the masked text of each token in turn."""

    def __init__(self, comment: Callable[[str], str]) -> None:
        self._comment = comment
        self._open = [_Bracket()]
        self._last = ""
        """The token before, if it was a name, a literal or a closing bracket."""
        self._last_end = -1

    def __call__(self, token: re.Match[str]) -> str:
        if token["comment"]:
            return self._comment(token[0])
        text, last, self._last = token[0], self._last, ""
        if token["opening"]:
            text = self._literal(token)
        elif token["name"]:
            if last.isidentifier():  # two words in a row are not one assignment's targets
                self._open[-1].names = []
            self._open[-1].names.append(text)
            self._last = text
        elif text in "([{":
            callee = last if self._last_end == token.start() else ""
            around = self._open[-1]
            self._open.append(_Bracket(text, callee, around.in_secret or around.is_secret))
        else:
            self._punctuation(text, last)
        self._last_end = token.end()
        return text

    def _literal(self, token: re.Match[str]) -> str:
        here, content = self._open[-1], token["content"]
        is_dict_key = here.kind == "{" and token.string.startswith(":", token.end())
        if re.fullmatch(r"[\w.-]+", content):
            here.names.append(content)
            self._last = f'"{content}'
        if here.hides(content, is_dict_key) and not holds_nothing(content):
            content = MASK + "\n" * content.count("\n")
        return token["opening"] + mask_text(content) + token["closing"]

    def _punctuation(self, text: str, last: str) -> None:
        here = self._open[-1]
        is_specific = last.lstrip('"').lower() not in EVERYDAY and is_secret_name(last)
        if text in ")]}":
            self._last = text
            if here.kind:
                self._open.pop()
                if here.kind == "[" or not here.callee:  # as in config["token"] = ...
                    self._open[-1].names += here.names
        elif text in ("=", ":=") or (text == ":" and here.kind == "{"):
            here.is_secret |= any(map(is_secret_name, here.names))
            here.is_assigned, here.names = True, []
        elif text in ("==", "!="):
            here.is_secret |= is_specific
        elif text == "," and here.kind:  # a value may follow its name, as in ["--token", ...]
            here.next_item(is_specific and last[:1] == '"' and not here.is_assigned)
        elif text in ";\n" and not here.kind:
            here.next_item()


def mask_code(code: str) -> str:
    """Mask code that perfnb suggests, and keep its comments."""
    return _TOKEN.sub(_Scanner(_mask_comment), code)


def _mask_comment(comment: str) -> str:
    before, sign, rest = comment.partition("#")
    return before + sign + mask_shapes(mask_code(rest.replace("#", "\0")).replace("\0", "#"))


@lru_cache(256)
def mask_source(source: str) -> str:
    """Mask the user's code and drop its comments, which may hold anything. Line numbers stay."""
    return _TOKEN.sub(_Scanner(lambda comment: ""), source)


@lru_cache(4096)
def mask_text(text: str) -> str:
    """Mask an error, a note or a setting. It may quote code, as a dict's repr does."""
    return mask_plain(mask_code(text) if "'" in text or '"' in text else text)


def mask_message(message: str) -> str:
    """Mask perfnb's own sentences, which quote the user's code between backticks."""
    parts = message.split("`")
    return "`".join((mask_source if at % 2 else mask_text)(part) for at, part in enumerate(parts))
