"""What a command is made of: arguments, and the readers that turn words into values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perfnb.commands.objects import resolve
from perfnb.commands.words import Word

Namespace = dict[str, Any] | None
Keywords = dict[str, Any]
Reader = Callable[[str, Namespace], Any]

TRUTH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


@dataclass(frozen=True)
class Cell:
    """The body of a cell magic."""

    source: str
    run: Callable[[], Any]
    """Runs it in the notebook's namespace, and returns its last expression's value."""


class Unreadable(Exception):
    """A reader's complaint: the kind of word that it expected."""


@dataclass(frozen=True)
class Argument:
    keyword: str
    metavar: str
    read: Reader
    help: str
    positional: bool = False
    required: bool = False
    switch: bool = False
    """The bare flag means on."""
    negatable: bool = False
    """`--no-flag` means off."""
    many: bool = False
    """A flag that may be repeated, or a positional that takes any number of words: a list."""
    rest: bool = False
    """A positional that takes all the words from its first on, whatever they look like."""
    choices: tuple[str, ...] = ()
    """For Tab, which also finds those in the reader, in `metavar`, or at the start of `help`."""

    def takes(self, word: str) -> bool:
        """Whether the word after this flag is its value. A switch may stand alone."""
        return not self.switch or word.lower() in (*TRUTH, "auto", *getattr(self.read, "words", ()))

    @property
    def flag(self) -> str:
        return "--" + self.keyword.replace("_", "-")


@dataclass(frozen=True)
class Command:
    help: str
    arguments: tuple[Argument, ...] = ()
    epilog: str | None = None
    call: Callable[[Keywords], Any] | None = None
    """Runs it from its keywords, where that is more than passing them to its function."""
    call_script: Callable[[Keywords, str], Any] | None = None
    """Runs it on a script. It also gets the program, `perfnb` or `%perfnb`."""
    call_cell: Callable[[Keywords, Cell], Any] | None = None
    """Runs it as a cell magic, which takes no positional arguments."""
    on_code: Command | None = None
    """Its form for a cell or a script, if this is its form for a model and data."""

    @property
    def flags(self) -> dict[str, Argument]:
        return {a.flag: a for a in self.arguments if not a.positional}


def text(word: str, _: Namespace) -> str:
    return str(word)


def number(kind: Callable[[str], Any], expected: str) -> Reader:
    def read(word: str, namespace: Namespace) -> Any:
        if isinstance(word, Word) and word.value is None:
            return None
        try:
            return kind(word)
        except ValueError:
            is_variable = namespace is not None and word in namespace
            raise Unreadable(f"{{{word}}} for that variable" if is_variable else expected) from None

    return read


@dataclass(frozen=True)
class TruthReader:
    other: Reader | None
    expected: str
    words: tuple[str, ...]

    def __call__(self, word: str, namespace: Namespace) -> Any:
        if word.lower() in TRUTH:
            return TRUTH[word.lower()]
        if word in self.words:
            return str(word)
        if self.other is None:
            raise Unreadable(self.expected)
        return self.other(word, namespace)


@dataclass(frozen=True)
class ObjectReader:
    built_in: tuple[str, ...]
    path: bool

    def __call__(self, word: str, namespace: Namespace) -> Any:
        return resolve(word, namespace, self.built_in, self.path)


def truth_or(other: Reader | None, expected: str, *words: str) -> Reader:
    return TruthReader(other, expected, words)


def object_or(*built_in: str, path: bool = False) -> Reader:
    return ObjectReader(built_in, path)


def ref(word: str, _: Namespace) -> Any:
    return getattr(getattr(word, "value", None), "id", None) or str(word)


def switch(keyword: str, help: str, read: Reader | None = None) -> Argument:
    read = read or truth_or(None, "on or off")
    return Argument(keyword, "on|off", read, help, switch=True, negatable=True)


WHOLE = number(int, "a whole number")
REF_HELP = "a run's id or a prefix of it, a name, or 'last'"
DEVICE = Argument(
    "device", "NAME", text, "auto (default), cpu, cuda or cuda:N", choices=("auto", "cpu", "cuda")
)
PRECISION = Argument(
    "precision", "NAME", text, "float32 (default) or bfloat16", choices=("float32", "bfloat16")
)
NAME = Argument("name", "TEXT", text, "what to call the run")
DISPLAY = switch("display", "show progress: on")
