"""The arguments of `train`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import perfnb
from perfnb.commands.arguments import (
    DEVICE,
    DISPLAY,
    NAME,
    PRECISION,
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
    settings, key = {argument.keyword: argument for argument in JOB}, flag.replace("-", "_")
    if key not in settings:
        hint = nearest(flag, (name.replace("_", "-") for name in settings))
        raise PerfnbError(f"{flag!r} cannot be swept; name one of train's settings.{hint}")
    return {key: [settings[key].read(value, namespace) for value in words]}


def _call(keywords: dict[str, Any]) -> Any:
    if "sweep" in keywords:
        pairs = [pair for part in keywords["sweep"] for pair in part.items()]
        keywords["sweep"] = dict(pairs)
        if len(keywords["sweep"]) < len(pairs):
            raise PerfnbError("A setting is swept twice; give all its values in one --sweep.")
    return perfnb.train(**keywords)


TENSORBOARD = Argument("tensorboard", "DIR", text, "also write TensorBoard logs to this folder")
_DATA = object_or("digits", path=True)

JOB = (
    Argument(
        "model",
        "MODEL",
        object_or("convnet", "mlp", "resnet18", "resnet50"),
        "your nn.Module, or convnet (default), mlp, resnet18 or resnet50",
        positional=True,
    ),
    Argument(
        "data",
        "DATA",
        _DATA,
        "your loader or Dataset, digits (default), or a path: images, shards, IDX or .npz",
        positional=True,
    ),
    Argument("val", "DATA", truth_or(_DATA, ""), "validation data, or off", negatable=True),
    Argument("loss", "OBJECT", object_or(), "loss(output, target); cross-entropy by default"),
    Argument(
        "optimizer",
        "OBJECT",
        object_or("adam", "adamw", "sgd"),
        "yours, adam, adamw or sgd; else Adam, with cosine decay for a built-in model",
    ),
    Argument("scheduler", "OBJECT", object_or(), "a learning-rate scheduler"),
    Argument("step", "OBJECT", object_or(), "step(model, batch) that returns the loss"),
    Argument("epochs", "N", WHOLE, "passes over the data: 1, or 10 on the digits"),
    Argument("steps", "N", WHOLE, "stop after this many optimizer steps"),
    Argument("batch_size", "N", WHOLE, "for a Dataset, a path or the digits: 128; image files 32"),
    Argument("image_size", "N", WHOLE, "scale images to N×N: the digits 32, image files 224"),
    switch("augment", "random crops and flips, for a path of images: off"),
    Argument("lr", "RATE", number(float, "a number"), "learning rate: 0.001"),
    Argument("accumulate", "N", WHOLE, "batches per optimizer step: 1"),
    PRECISION,
    DEVICE,
    Argument("seed", "N", WHOLE, "seed torch, NumPy and random"),
    Argument(
        "prefetch",
        "auto|off|N",
        truth_or(number(int, "auto, off or a depth"), "", "auto"),
        "load batches ahead on a thread: auto",
        negatable=True,
    ),
    switch("cache", "reuse buffers and retain the heap: on"),
    switch("kernels", "Numba kernels: auto", truth_or(None, "auto, on or off", "auto")),
    switch("plain", "stock PyTorch: no prefetch, cache or kernels"),
    Argument("workers", "N", WHOLE, "loader processes or image threads; with --ray, ranks"),
    Argument("threads", "N", WHOLE, "torch's CPU threads"),
    switch("channels_last", "convolutions' weights in channels-last: off"),
    switch("fused", "torch's fused Adam, AdamW or SGD: off"),
    switch("freeze_gc", "keep the garbage collector off existing objects: off"),
    switch("compile", "torch.compile, in place of the kernels: off"),
    Argument("log_every", "N", WHOLE, "steps between metric points: 10"),
    Argument("scheduler_interval", "WHEN", text, "auto (default), step or epoch"),
    Argument("directions", "PAIRS", _directions, "which way is best, such as f1=max,error=min"),
)
"""What describes a job, for `train` and `tune` alike."""

_TRAIN = (
    *JOB,
    Argument(
        "sweep",
        "FLAG=A,B",
        _sweep,
        "compare these values of a flag on copies of the model; repeat it to combine flags",
        many=True,
    ),
    Argument("repeats", "N", WHOLE, "runs of each combination in a sweep: 5"),
    Argument("ray", "ADDRESS", text, "train on a running Ray cluster, such as auto"),
    TENSORBOARD,
    NAME,
    DISPLAY,
)

TRAIN = Command(
    "train a model under a live view, and store the run",
    _TRAIN,
    epilog="Give your own objects as {objects}.",
    call=_call,
)
