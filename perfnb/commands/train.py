"""The commands `train` and `tune`, whose flags are made from `options.py`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import perfnb
from perfnb.commands import own_code
from perfnb.commands.arguments import (
    WHOLE,
    Argument,
    Command,
    Namespace,
    Unreadable,
    number,
    object_or,
    switch,
    text,
    truth_or,
)
from perfnb.commands.objects import resolve
from perfnb.commands.words import Word
from perfnb.errors import PerfnbError, nearest
from perfnb.options import (
    EFFECTS,
    About,
    AutotuneOptions,
    LoopOptions,
    Options,
    TrainOptions,
    TuneOptions,
    described,
)


def _directions(word: str, namespace: Namespace) -> Any:
    if isinstance(word, Word) or word in (namespace or ()):
        return resolve(word, namespace)
    pairs = [pair.partition("=") for pair in word.split(",")]
    if not all(name and equals for name, equals, _ in pairs):
        raise Unreadable("pairs such as f1=max,error=min")
    return {name.strip(): direction.strip() for name, _, direction in pairs}


def _sweep(word: str, namespace: Namespace) -> Any:
    """`key=a,b`, each value read as that key's flag would read it; or a dict."""
    if isinstance(word, Word) or word in (namespace or ()):
        given = resolve(word, namespace)
        if not isinstance(given, Mapping):
            raise Unreadable("a dict of lists, or a setting and its values, as in prefetch=off,2,8")
        return given
    flag, _, values = word.partition("=")
    words = [value.strip() for value in values.removeprefix("[").removesuffix("]").split(",")]
    if not all(words):
        raise Unreadable("a setting and its values, such as prefetch=off,2,8")
    settings, key = described(Options), flag.replace("-", "_")
    if key not in settings:
        hint = nearest(flag, (name.replace("_", "-") for name in settings))
        raise PerfnbError(f"{flag!r} cannot be swept; name one of train's settings.{hint}")
    return {key: [argument(key, settings[key]).read(value, namespace) for value in words]}


def _call(keywords: dict[str, Any]) -> Any:
    if "sweep" in keywords:
        pairs = [pair for part in keywords["sweep"] for pair in part.items()]
        keywords["sweep"] = dict(pairs)
        if len(keywords["sweep"]) < len(pairs):
            raise PerfnbError("A setting is swept twice; give all its values in one --sweep.")
    return perfnb.train(**keywords)


_DATA = object_or("digits", path=True)
_READERS = {
    "DATA": _DATA,
    "DATA|off": truth_or(_DATA, ""),
    "N": WHOLE,
    "NUMBER": number(float, "a number"),
    "SECONDS": number(float, "seconds"),
    "PAIRS": _directions,
    "FLAG=A,B": _sweep,
    "auto|off|N": truth_or(number(int, "auto, off or a depth"), "", "auto"),
}
"""By an option's `metavar`."""


def argument(keyword: str, about: About) -> Argument:
    """The flag, or the positional argument, for one of the options."""
    words = tuple(choice for choice in about.choices if isinstance(choice, str))
    if about.metavar == "on|off":
        read = truth_or(None, ", ".join([*words, "on or off"]), *words)
        return switch(keyword, about.help, read)
    is_object = about.metavar in ("MODEL", "OBJECT")
    return Argument(
        keyword,
        about.metavar,
        object_or(*about.built_in) if is_object else _READERS.get(about.metavar, text),
        about.help,
        positional=keyword in ("model", "data"),
        negatable="off" in about.metavar,
        many=keyword == "sweep",
        choices=EFFECTS if keyword == "allow" else words or about.built_in * (not is_object),
    )


def _arguments(kind: type) -> tuple[Argument, ...]:
    return tuple(argument(*option) for option in described(kind).items())


STEPS, SECONDS, TENSORBOARD = (
    argument(name, described(LoopOptions)[name]) for name in ("steps", "seconds", "tensorboard")
)
TRAIN = Command(
    "train a model under a live view, and store the run",
    _arguments(TrainOptions),
    epilog="Give your own objects as {objects}. Repeat --sweep to combine flags.",
    call=_call,
    on_code=own_code.command(
        "train",
        "run a cell, a script or a model with speed-ups, under a live view",
        _arguments(LoopOptions),
        own_code.start_train,
    ),
)
TUNE = Command(
    "try speed-ups on copies of a model, and say which help",
    _arguments(TuneOptions),
    epilog="A speed-up that you set is held at that value, but --precision and --compile ask for "
    "a trial. Give your own objects as {objects}.",
    on_code=own_code.command(
        "tune",
        "try speed-ups on a cell, a script or a model, and prove the gain",
        _arguments(AutotuneOptions),
        own_code.start_tune,
    ),
)
