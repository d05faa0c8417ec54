"""Secrets in plain text. They are known by their shape, or by the name that comes before them."""

from __future__ import annotations

import hashlib
import re
from functools import lru_cache

MASK = "***"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SECRET_ANYWHERE = re.compile(r"passw(or)?d|passphrase|secret(?!ar)|credential|authorization")
_SECRET_AT_THE_END = re.compile(
    r"(^|_)(pwd?|pass|passcode|pin|pat|o?auth|creds?|cookies?|bearer|sig|signature|dsn|webhook"
    r"|session_?id|(api|access|auth|private|app)?key|[a-z]*token|(api|access|auth)_(key|token)s)$"
)
_MACHINE_LEARNING = re.compile(
    r"(^|_)((pad|eos|bos|unk|cls|sep|mask|special|start|end|stop|next|image|per)_token"
    r"|(label|image|input|output|target|text|sort|metric|loss|cache|state|feature|mask)_key"
    r"|(forward|backward|first|second)_pass)$"
)
EVERYDAY = frozenset(("key", "token", "pass", "pin", "pat", "sig", "signature"))
"""Alone, these name a secret only where a value is assigned to them."""

_PRIVATE_KEY = re.compile(r"(?<=PRIVATE KEY-----)[\w+/=\s\\:,]{16,}(?<!\\)")
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|gh[pousr]|github_pat|npm|gsk|r8|wandb_v1|[sr]k_(?:live|test))_"
    r"|(?:sk|glpat|xox[a-z]|xapp|pypi)-|ya29\.|AKIA|ASIA(?=[A-Z0-9]{16})|AIza|eyJ)"
    r"(?=[\w-]{0,40}?(?:[A-Z]|\d{3}|[a-z0-9]{14}))[\w-]{6,}(?:\.[\w-]{8,})*"
)
# The last branch is a password whose line was cut short.
_URL_USER = re.compile(
    r"(?<=://)(?:[^\s/'\"]+(?=@)|[^\s/:@'\"]*:(?!\d+/)[^\s'\"]{1,200}(?=@)|\w+:(?![\d{])[^\s/'\"]+$)"
)
_URL_QUERY = re.compile(r"(?<=[?&#])([\w.%\[\]-]+=)([^\s&#'\"`\\<>]*[^\s&#'\"`\\<>.,;)])")
_SCHEMES = r"(?:Bearer|Basic|Token|Digest)"
_HEADER = re.compile(
    rf"(?i)((?:authorization|cookie): *+(?:{_SCHEMES} ++)?+)([^\n'\"`\\]+)"
    r"|(\bBearer +)([^\s'\"`\\]+)"
)
_COMMAND_USER = re.compile(r"((?<!\S)(?:-u|--user)[ =])([^\s:'\"\\]+:[^\s'\"\\]+)")
_NAMED = re.compile(
    r"(?<![\w-])(?P<name>(?i:(?:api|access|private|secret) )?+[\w-]++)"
    r"(?P<link> *= *(?!=)|(?: provided| is| was)?: *| (?:is |was )?|['\"], *(?=['\"])"
    r"|\\['\"]: *\\['\"])"
    r"(?=(?P<value>b?'[^'\n]*'|b?\"[^\"\n]*\"|[^\s'\"`\\;&]{0,999}[^\s'\"`\\;&.,:)]))"
)
_NO_SECRET = re.compile(
    rf"(?:{_SCHEMES} )?(?:\{{[\w.]*\}}|[\W_])*|%\w|\$\{{?[A-Z_]+\}}?|\*{{3}}[0-9a-f]{{4}}"
    r"|None|True|False"
)
_RUN = re.compile(r"[A-Za-z0-9_+/-]{16,}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PRONOUNCEABLE = re.compile(
    r"(?i)(?=.*[aeiouy])(?!.*(?:[^aeiouy]{5}|j[^aeiouy]|q[^uw]|[^aeiouys][qxz]|[^aeiouybdn]j))[a-z]{3,24}"
)


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a variable, flag, header or key of this name would hold a secret."""
    words = "_".join(word for word in _WORD.findall(name) if word.isalpha()).lower()
    if _SECRET_ANYWHERE.search(words):
        return True
    return bool(_SECRET_AT_THE_END.search(words)) and not _MACHINE_LEARNING.search(words)


def holds_nothing(value: str) -> bool:
    """Whether it is empty, masked already, or only a placeholder such as `Bearer {token}`."""
    return bool(_NO_SECRET.fullmatch(value))


def _hidden(value: str) -> str:
    return value if holds_nothing(value) else MASK


def _told_apart(value: str) -> str:
    """Mask what may not be a secret. Four digits of its hash keep two data sets distinct."""
    digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()
    return value if holds_nothing(value) else MASK + digest[:4]


def _query(found: re.Match[str]) -> str:
    name, value = found.groups()
    if is_secret_name(name):
        return name + _hidden(value)
    return name + (_told_apart(value) if len(value) > 5 else value)


@lru_cache(4096)
def mask_label(text: str) -> str:
    """Mask only URL credentials and well-known tokens, in a name that is used for look-ups."""
    text = _URL_USER.sub(lambda found: _hidden(found[0]), text)
    text = _URL_QUERY.sub(_query, text)
    return _ISSUED.sub(MASK, text)


def mask_shapes(text: str) -> str:
    """Mask what looks like a secret wherever it stands."""
    text = _PRIVATE_KEY.sub(lambda found: MASK + "\n" * found[0].count("\n"), text)
    return _RUN.sub(_run, mask_label(text))


def _run(found: re.Match[str]) -> str:
    run = found[0]
    if _is_random(run) and not run.startswith("/tmp/"):
        return _told_apart(run)
    return "/".join(
        _told_apart(part)
        if _is_random(part) or _UUID.search(part) or any(map(_is_random, re.split("[_+-]", part)))
        else part
        for part in run.split("/")
    )


def _is_random(text: str) -> bool:
    """Whether it is long, has few separators, and is not mostly made of words."""
    pieces = re.findall("[A-Za-z0-9]+", text)
    size = sum(map(len, pieces))
    if size < max(16, (5 if size >= 30 else 7) * len(pieces)) or sum(map(str.isalpha, text)) < 3:
        return False
    words = _WORD.findall(text)
    in_words = sum(len(word) for word in words if _PRONOUNCEABLE.fullmatch(word))
    if len(pieces) > 1:  # a path is often not made of words, but it seldom keeps changing case
        is_mixed = text not in (text.lower(), text.upper())
        return is_mixed and size < 3.6 * len(words) and in_words < 0.6 * size
    if re.fullmatch("[0-9a-fA-F]+", text) or sum(map(str.isdigit, words)) >= 4:
        return True
    return in_words < size * (0.5 if size < 24 else 0.7) or size < 2.4 * len(words)


def mask_plain(text: str) -> str:
    """Mask by shape, and also the value in `password=x`, `--token x` or `Authorization: x`."""
    text = _HEADER.sub(lambda m: (m[1] or m[3]) + _hidden(m[2] or m[4]), mask_shapes(text))
    text = _COMMAND_USER.sub(lambda found: found[1] + _hidden(found[2]), text)
    kept, done = list[str](), 0
    for found in _NAMED.finditer(text):
        quoted = re.fullmatch(r"(b?['\"])(.*)(['\"])", found["value"])
        opening, value, closing = quoted.groups() if quoted else ("", found["value"], "")
        if found.start() >= done and _is_named_secret(found, value, bool(quoted)):
            kept += text[done : found.end()], opening, _hidden(value), closing
            done = found.end("value")
    return "".join(kept) + text[done:]


def _is_named_secret(found: re.Match[str], value: str, is_quoted: bool) -> bool:
    name, link = found["name"], found["link"].strip()
    if not is_secret_name(name) or re.fullmatch(rf"{_SCHEMES}|\d{{1,3}}|[{{%].*", value):
        return False
    if link == "=" or name.startswith("--"):
        return not value.startswith("--")
    if "," in link or name.lower() in EVERYDAY - {"token"}:  # as in "Missing key 'fc.weight'"
        return False
    return is_quoted or ":" in link or bool(re.search(r"[a-zA-Z].*[\d_A-Z]|\d.*[a-zA-Z]", value))
