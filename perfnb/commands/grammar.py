"""The commands and their arguments. Each command is the `perfnb` function of the same name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perfnb.commands.objects import resolve
from perfnb.commands.words import Word

Namespace = dict[str, Any] | None
Reader = Callable[[str, Namespace], Any]

TRUTH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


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

    @property
    def flag(self) -> str:
        return "--" + self.keyword.replace("_", "-")


@dataclass(frozen=True)
class Command:
    help: str
    arguments: tuple[Argument, ...] = ()


def _text(word: str, _: Namespace) -> str:
    return str(word)


def _number(kind: Callable[[str], Any], expected: str) -> Reader:
    def read(word: str, namespace: Namespace) -> Any:
        if isinstance(word, Word) and word.value is None:
            return None
        try:
            return kind(word)
        except ValueError:
            is_variable = namespace is not None and word in namespace
            raise Unreadable(f"{{{word}}} for that variable" if is_variable else expected) from None

    return read


def _truth_or(other: Reader | None, expected: str, *words: str) -> Reader:
    def read(word: str, namespace: Namespace) -> Any:
        if word.lower() in TRUTH:
            return TRUTH[word.lower()]
        if word in words:
            return str(word)
        if other is None:
            raise Unreadable(expected)
        return other(word, namespace)

    return read


def _object(*built_in: str, path: bool = False) -> Reader:
    return lambda word, namespace: resolve(word, namespace, built_in, path)


def _directions(word: str, namespace: Namespace) -> Any:
    if isinstance(word, Word) or word in (namespace or ()):
        return resolve(word, namespace)
    pairs = [pair.partition("=") for pair in word.split(",")]
    if not all(name and equals for name, equals, _ in pairs):
        raise Unreadable("pairs such as f1=max,error=min")
    return {name.strip(): direction.strip() for name, _, direction in pairs}


def _ref(word: str, _: Namespace) -> Any:
    return getattr(getattr(word, "value", None), "id", None) or str(word)


def _switch(keyword: str, help: str, read: Reader | None = None) -> Argument:
    read = read or _truth_or(None, "on or off")
    return Argument(keyword, "on|off", read, help, switch=True, negatable=True)


_WHOLE = _number(int, "a whole number")
_DATA = _object("digits", path=True)
_REF_HELP = "a run's id or a prefix of it, a name, or 'last'"
_DEVICE = Argument("device", "NAME", _text, "auto (default), cpu, cuda or cuda:N")
_PRECISION = Argument("precision", "NAME", _text, "float32 (default) or bfloat16")
_NAME = Argument("name", "TEXT", _text, "what to call the run")
_DISPLAY = _switch("display", "show progress: on")

_TRAIN = (
    Argument(
        "model",
        "MODEL",
        _object("convnet", "mlp", "resnet18"),
        "your nn.Module, or convnet (default), mlp or resnet18",
        positional=True,
    ),
    Argument(
        "data",
        "DATA",
        _DATA,
        "your loader or Dataset, digits (default), an IDX folder or an .npz file",
        positional=True,
    ),
    Argument("val", "DATA", _truth_or(_DATA, ""), "validation data, or off", negatable=True),
    Argument("loss", "OBJECT", _object(), "loss(output, target); cross-entropy by default"),
    Argument(
        "optimizer",
        "OBJECT",
        _object("adam", "adamw", "sgd"),
        "yours, adam (default), adamw or sgd",
    ),
    Argument("scheduler", "OBJECT", _object(), "a learning-rate scheduler"),
    Argument("step", "OBJECT", _object(), "step(model, batch) that returns the loss"),
    Argument("epochs", "N", _WHOLE, "passes over the data: 1, or 10 on the digits"),
    Argument("steps", "N", _WHOLE, "stop after this many optimizer steps"),
    Argument("batch_size", "N", _WHOLE, "for a Dataset, a file or the digits: 128"),
    Argument("image_size", "N", _WHOLE, "scale the digits (32) or a file's images to N×N"),
    Argument("lr", "RATE", _number(float, "a number"), "learning rate: 0.001"),
    Argument("accumulate", "N", _WHOLE, "batches per optimizer step: 1"),
    _PRECISION,
    _DEVICE,
    Argument("seed", "N", _WHOLE, "seed torch, NumPy and random"),
    Argument(
        "prefetch",
        "auto|off|N",
        _truth_or(_number(int, "auto, off or a depth"), "", "auto"),
        "load batches ahead on a thread: auto",
        negatable=True,
    ),
    _switch("cache", "reuse buffers and retain the heap: on"),
    _switch("kernels", "Numba kernels: auto", _truth_or(None, "auto, on or off", "auto")),
    _switch("plain", "stock PyTorch: no prefetch, cache or kernels"),
    Argument("log_every", "N", _WHOLE, "steps between metric points: 10"),
    Argument("scheduler_interval", "WHEN", _text, "auto (default), step or epoch"),
    Argument("directions", "PAIRS", _directions, "which way is best, such as f1=max,error=min"),
    _NAME,
    _DISPLAY,
)

_BENCH = (
    Argument("suite", "SUITE", _text, "kernels or memory", positional=True, required=True),
    Argument("repeats", "N", _WHOLE, "timed rounds per case: 10"),
    _DEVICE,
    _PRECISION,
    _switch("compile", "also time torch.compile: off"),
    _NAME,
    _DISPLAY,
)

COMMANDS = {
    "train": Command("train a model under a live view, and store the run", _TRAIN),
    "bench": Command("time the kernels or the memory cache beside stock torch", _BENCH),
    "runs": Command("list the stored runs"),
    "show": Command("show a run's report", (Argument("ref", "REF", _ref, _REF_HELP, True),)),
    "delete": Command("remove a run", (Argument("ref", "REF", _ref, _REF_HELP, True, True),)),
}
