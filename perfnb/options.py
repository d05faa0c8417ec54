"""The keywords of `train` and `tune`: their types, defaults, checks and help.

The functions' signatures and docstrings, and the commands' flags, are all made from these
dataclasses. This module imports no torch, so that `--help` and a mistyped flag answer at once.
"""

import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, Self, TypeVar

from perfnb.errors import PerfnbError, nearest, one_of, whole_number

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import Dataset

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class About:
    """One option's help and allowed values. `metavar` also tells a command how to read it."""

    help: str
    metavar: str = "on|off"
    choices: tuple[Any, ...] = ()
    minimum: int | None = None
    """If set, the value is a whole number of at least this."""
    built_in: tuple[str, ...] = ()
    """Names that may stand in for an object."""
    default: Any = False
    """For a speed-up, the value that `train` uses when none is given."""
    off: Any = False
    """For a speed-up, the value at which it changes nothing."""


def _switch(help: str, default: bool = False) -> About:
    return About(help, choices=(True, False), default=default)


def _count(help: str, minimum: int = 1) -> About:
    return About(help, "N", minimum=minimum, default=None, off=None)


def _choice(help: str, *choices: str) -> About:
    return About(help, "NAME", choices, default=choices[0], off=choices[0])


def described(kind: Any) -> dict[str, About]:
    """Each option of a dataclass below, by name."""
    return {field.name: field.type.__metadata__[0] for field in fields(kind)}  # type: ignore[union-attr]


@dataclass(kw_only=True)
class SpeedOptions:
    """A keyword for each speed-up in `speedups/registry.py`. None means its default."""

    batched_fetch: Annotated[
        bool | None, _switch("Fetch a TensorDataset's batch with one index. On by default.", True)
    ] = None
    workers: Annotated[
        int | None, _count("Loader processes, or threads for image files. With ray, ranks.", 0)
    ] = None
    pin_memory: Annotated[
        str | bool,
        About(
            "Copy batches to a CUDA GPU from pinned memory, without waiting. auto does so only "
            "in train's own loop.",
            choices=("auto", True, False),
            default="auto",
        ),
    ] = "auto"
    persistent_workers: Annotated[
        bool | None, _switch("Keep a loader's workers from epoch to epoch.")
    ] = None
    prefetch: Annotated[
        str | bool | int,
        About(
            "Batches to load ahead on a thread. auto uses a thread only where none of your code "
            "would run on it.",
            "auto|off|N",
            default="auto",
        ),
    ] = "auto"
    cache: Annotated[
        bool | None, _switch("Reuse buffers and retain the heap. On by default.", True)
    ] = None
    channels_last: Annotated[
        bool | None, _switch("Keep the convolutions' weights channels-last.")
    ] = None
    fused: Annotated[
        bool | None, _switch("Use torch's fused Adam, AdamW or SGD. On by default.", True)
    ] = None
    kernels: Annotated[
        str | bool,
        About(
            "Numba kernels. auto uses them on the shapes where they beat torch.",
            choices=("auto", True, False),
            default="auto",
        ),
    ] = "auto"
    threads: Annotated[int | None, _count("Torch's CPU threads.")] = None
    freeze_gc: Annotated[
        bool | None, _switch("Keep the garbage collector off the objects that exist already.")
    ] = None
    cudnn_benchmark: Annotated[
        bool | None, _switch("Have cuDNN time its convolution algorithms, and keep the fastest.")
    ] = None
    tf32: Annotated[
        bool | None, _switch("Multiply float32 matrices in TF32, on Ampere and later GPUs.")
    ] = None
    precision: Annotated[
        str,
        _choice(
            "float32, or bfloat16 or float16 under autocast. float16 also scales the loss.",
            "float32",
            "bfloat16",
            "float16",
        ),
    ] = "float32"
    compile: Annotated[
        bool | str,
        About(
            "Use torch.compile, in place of the kernels. cuda-graphs also replays CUDA graphs.",
            choices=(True, False, "cuda-graphs"),
        ),
    ] = False
    plain: Annotated[bool, _switch("Stock PyTorch: no speed-up is on by default.")] = False

    def __post_init__(self) -> None:
        for name, about in described(type(self)).items():
            if (value := getattr(self, name)) is None and getattr(type(self), name) is None:
                continue
            if about.choices:
                one_of(name, value, about.choices)
            elif about.minimum is not None:
                setattr(self, name, whole_number(name, value, about.minimum))
        if self.prefetch != "auto" and not isinstance(self.prefetch, bool):
            if not isinstance(self.prefetch, numbers.Integral) or self.prefetch < 0:
                raise PerfnbError(f"prefetch is {self.prefetch!r}; use 'auto', False or a depth.")
            self.prefetch = int(self.prefetch) or False

    def given(self) -> dict[str, Any]:
        """The speed-ups that the user has set, whether on or off."""
        return {k: getattr(self, k) for k in OFF if getattr(self, k) != getattr(SpeedOptions, k)}

    def speedups(self) -> dict[str, Any]:
        """The speed-ups that are on, with their values, once the defaults are filled in."""
        given = self.given()
        if self.plain and (self.kernels is True or given.get("prefetch")):
            raise PerfnbError("plain means no prefetch and no kernels; ask for one or the other.")
        if self.compile and self.kernels is True:
            raise PerfnbError("torch.compile brings its own kernels; ask for one or the other.")
        values = {**given, "cache": False} if self.plain else {**DEFAULTS, **given}
        if self.compile:
            values["kernels"] = False
        return {name: value for name, value in values.items() if value != OFF[name]}

    def only(self, speedups: Mapping[str, Any]) -> Self:
        """The same options with these speed-ups on, and all others off."""
        return replace(self, **{**OFF, **speedups})


OFF = {name: about.off for name, about in described(SpeedOptions).items() if name != "plain"}
DEFAULTS = {k: a.default for k, a in described(SpeedOptions).items() if a.default != a.off}
"""The speed-ups that are on unless the user says otherwise."""

MODELS = ("convnet", "mlp", "resnet18", "resnet50")


@dataclass
class JobOptions:
    model: Annotated[
        "nn.Module | str",
        About(f"Your nn.Module, or one of {', '.join(MODELS)}.", "MODEL", built_in=MODELS),
    ] = "convnet"
    data: Annotated[
        "Iterable[Any] | Dataset[Any] | str | os.PathLike[str]",
        About("Batches, a Dataset, digits, or a path: images, shards, IDX files or .npz.", "DATA"),
    ] = "digits"
    _: KW_ONLY
    val: Annotated[
        "Iterable[Any] | Dataset[Any] | str | os.PathLike[str] | bool | None",
        About("Data to evaluate after each epoch, or off. Files bring their own.", "DATA|off"),
    ] = None
    loss: Annotated[
        "Callable[..., Tensor] | None",
        About("loss(output, target), the batch's mean. Cross-entropy by default.", "OBJECT"),
    ] = None
    optimizer: Annotated[
        Any,
        About(
            "Yours, a function of the parameters that makes one, adam, adamw or sgd. The default "
            "is Adam, with cosine decay for a built-in model.",
            "OBJECT",
            built_in=("adam", "adamw", "sgd"),
        ),
    ] = None
    scheduler: Annotated[
        Any, About("A scheduler, or a function of the optimizer that makes one.", "OBJECT")
    ] = None
    step: Annotated[
        "Callable[[Any, Any], Tensor] | None",
        About("step(model, batch) returns the loss, for batches of any other form.", "OBJECT"),
    ] = None
    epochs: Annotated[int | None, _count("Passes over the data: 1, or 10 on the digits.")] = None
    steps: Annotated[int | None, _count("Stop after this many optimizer steps.")] = None
    batch_size: Annotated[
        int | None, _count("For a Dataset, a path or the digits: 128, or 32 for image files.")
    ] = None
    image_size: Annotated[
        int | None, _count("Scale images to N×N: 32 for the digits, and 224 for image files.")
    ] = None
    augment: Annotated[
        bool, _switch("Crop and flip a path's images at random. A flip can change a label.")
    ] = False
    lr: Annotated[
        float | None, About("The learning rate of an optimizer made here: 0.001.", "NUMBER")
    ] = None
    accumulate: Annotated[int, _count("Batches per optimizer step: 1.")] = 1
    device: Annotated[
        Any,
        About(
            "auto (default), cpu, cuda, cuda:N or mps.",
            "NAME",
            built_in=("auto", "cpu", "cuda", "mps"),
        ),
    ] = "auto"
    seed: Annotated[int | None, _count("Seed torch, NumPy and random first.", 0)] = None
    log_every: Annotated[int, _count("Steps between metric points: 10.")] = 10
    scheduler_interval: Annotated[
        str, _choice("step or epoch. auto refuses an ambiguous scheduler.", "auto", "step", "epoch")
    ] = "auto"
    directions: Annotated[
        Mapping[str, str] | None,
        About("Which way is best for metrics given to perfnb.log, such as f1=max.", "PAIRS"),
    ] = None


OBJECTS = ("model", "data", "val", "loss", "optimizer", "scheduler", "step", "device")
"""The options that hold the user's objects. The rest are plain values, stored in `run.config`."""


@dataclass(kw_only=True)
class Options(SpeedOptions, JobOptions):
    """All that describes a training job."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed is not None and self.seed >= 2**32:
            raise PerfnbError(f"seed is {self.seed}; give one below 2**32, as NumPy requires.")
        if self.lr is not None:
            if not isinstance(self.lr, numbers.Real) or not 0 <= float(self.lr) < math.inf:
                raise PerfnbError(f"lr is {self.lr!r}; give a number of at least 0, such as 1e-3.")
            self.lr = float(self.lr)
        if not isinstance(self.directions, Mapping | None):
            raise PerfnbError("directions must be a dict, such as {'f1': 'max'}.")
        self.directions = {str(name): value for name, value in (self.directions or {}).items()}
        for name, direction in self.directions.items():
            one_of(f"The direction of {name!r}", direction, ("min", "max"))

    def job(self) -> "Options":
        """Without a subclass's own options."""
        return Options(**{name: getattr(self, name) for name in described(Options)})


Name = Annotated[str | None, About("What to call the run.", "TEXT")]
Display = Annotated[bool, About("Show progress and the result. On by default.")]


@dataclass(kw_only=True)
class TrainOptions(Options):
    sweep: Annotated[
        Mapping[str, Iterable[Any]] | None,
        About("Compare these values of options on copies of the model, in turns.", "FLAG=A,B"),
    ] = None
    repeats: Annotated[int | None, _count("Runs of each combination in a sweep: 5.")] = None
    ray: Annotated[str | None, About("A running Ray cluster's address, or auto.", "ADDRESS")] = None
    tensorboard: Annotated[
        str | os.PathLike[str] | None, About("A folder to write TensorBoard logs to.", "DIR")
    ] = None
    name: Name = None
    display: Display = True


@dataclass(kw_only=True)
class TuneOptions(Options):
    budget: Annotated[float, About("The most seconds that it may take: 60.", "SECONDS")] = 60
    name: Name = None
    display: Display = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget = seconds("budget", self.budget)


Steps = Annotated[int | None, _count("End the code cleanly after this many optimizer steps.")]
Seconds = Annotated[float | None, About("End the code cleanly after this long.", "SECONDS")]
EFFECTS = ("loading", "precision", "compile")
"""The kinds of speed-up that are tried on real training only if they are allowed."""


@dataclass(kw_only=True)
class LoopOptions(SpeedOptions):
    """For `train` on a cell or a script."""

    steps: Steps = None
    seconds: Seconds = None
    log_every: Annotated[int, described(JobOptions)["log_every"]] = 10
    tensorboard: Annotated[Any, described(TrainOptions)["tensorboard"]] = None
    name: Name = None
    display: Display = True


@dataclass
class AutotuneOptions:
    budget: Annotated[
        float, About("The most seconds of the training to use for trials: 60.", "SECONDS")
    ] = 60
    allow: Annotated[
        str | Iterable[str],
        About(f"Also try what may change the result: {', '.join(EFFECTS)}.", "A,B"),
    ] = ()
    name: Name = None
    display: Display = True
    _: KW_ONLY
    steps: Steps = None
    seconds: Seconds = None

    def __post_init__(self) -> None:
        self.budget = seconds("budget", self.budget)
        if not isinstance(self.allow, Iterable):
            raise PerfnbError(f"allow is {self.allow!r}; give some of {', '.join(EFFECTS)}.")
        words = self.allow.replace(",", " ").split() if isinstance(self.allow, str) else self.allow
        self.allow = tuple(dict.fromkeys(str(word).lower() for word in words))
        for word in self.allow:
            one_of("An item of allow", word, EFFECTS)


def as_keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def as_flags(values: Mapping[str, Any]) -> str:
    def flag(name: str, value: Any) -> str:
        if name == "prefetch" and value is True:  # it is no switch, and needs a value
            return "--prefetch on"
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name} {','.join(value) if isinstance(value, tuple) else value}"

    return " ".join(flag(name.replace("_", "-"), value) for name, value in values.items())


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < value < math.inf:  # type: ignore[operator]
        raise PerfnbError(f"{name} is {value!r:.40}; give the seconds to spend, such as 60.")
    return float(value)


def takes(kind: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Turn `function(options)` into a function of the options' keywords, for editors and `help`."""
    about = described(kind)

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @functools.wraps(function, ("__module__", "__name__", "__qualname__"))
        def call(*args: P.args, **keywords: P.kwargs) -> R:
            for key in keywords.keys() - about.keys():
                raise TypeError(f"{call.__name__}() has no keyword {key!r}.{nearest(key, about)}")
            return function(kind(*args, **keywords))

        parameters = [
            p.replace(annotation=getattr(t := p.annotation.__origin__, "__forward_arg__", t))
            for p in inspect.signature(kind).parameters.values()
        ]
        call.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        lines = "".join(f"\n    {name}: {option.help}" for name, option in about.items())
        call.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:{lines}"
        del call.__wrapped__
        return call

    return decorate
