"""The command that would test a ratio which rests on one run a side."""

from __future__ import annotations

import shlex
from typing import Any

from perfnb.analysis.compare.differences import HARMLESS, differing, values
from perfnb.analysis.compare.run_groups import Group
from perfnb.analysis.compare.run_summary import RunSummary
from perfnb.options import DEFAULTS, MODELS, OBJECTS, OFF, Options, described

_FLAGS = {
    **{k: getattr(Options, k) for k in described(Options) if k not in (*OBJECTS, *HARMLESS)},
    **OFF,
    **DEFAULTS,
    "device": None,
}
"""The settings that a sweep can vary, with their defaults."""
del _FLAGS["scheduler_interval"]  # a run records what it came to, not what was given
_OPTIMIZERS = {"Adam": None, "AdamW": "adamw", "SGD": "sgd"}


def advice(groups: list[Group]) -> str:
    """A sentence, with its commands in backticks. The first group is the baseline."""
    runs = [run for group in groups for run in group.counted]
    if command := _sweep(runs):
        return f"To test it: `{command}`"
    names = [group.counted[0].name for group in groups]
    at_once = ""
    if all(len(run.config.get("candidates", ())) == 1 for run in runs):
        at_once = "time them in turns as one dict of callables for perfnb.bench, or "
    start = f"To test it, {at_once}run each five times, in turns and under its own name, and"
    if len(set(names)) < len(names):
        return f"{start} compare those names."
    guard = "-- " * any(name.startswith("-") for name in names)
    return f"{start} then: `perfnb compare {guard}{shlex.join(names)}`"


def _sweep(runs: list[RunSummary]) -> str | None:
    """The sweep that repeats these runs, where they differ only in one of `train`'s flags."""
    if any(run.config.get("profile") for run in runs):  # the user's own loop has no sweep
        return None
    if any(
        run.kind != "train" or "ranks" in run.config or "plain" not in run.config for run in runs
    ):
        return None
    implied = tuple(DEFAULTS) if any(run.config["plain"] for run in runs) else ()
    varied = [key for key in differing(runs, "config") if key not in (*HARMLESS, *implied)]
    if len(varied) != 1 or varied[0] not in _FLAGS or None in values(runs, "config", varied[0]):
        return None
    if set(differing(runs, "environment")) - {varied[0]}:
        return None  # a sweep has one version of the code, on one machine
    tuned = [run for run in runs if not run.config["plain"]]
    if any(run.config.get(key, _FLAGS[key]) != _FLAGS[key] for run in tuned for key in implied):
        return None  # `plain` would override them
    choices = ",".join(map(_word, values(runs, "config", varied[0])))
    job = " ".join(_job(runs[0].config, (*varied, *implied)))
    return f"perfnb train {job} --sweep {varied[0].replace('_', '-')}={choices} --repeats 5"


def _job(config: dict[str, Any], swept: tuple[str, ...]) -> list[str]:
    """`train`'s arguments. A word in capitals stands for an object that had no name."""
    named = config.get("call", {}).get("arguments", {})
    built_in = config["model"] in MODELS
    digits = config["data"] == "digits"
    from_file = digits or "mean" in config  # which only perfnb's own readers record
    own_data = named.get("data", "DATASET" if "batch_size" in swept else "DATA")
    if "data" in named and "batch_size" in swept and "batch_size" not in named:
        own_data += ".dataset"  # it was a loader, whose batch size is fixed
    words = [config["model"] if built_in else named.get("model", "MODEL")]
    words.append(shlex.quote(config["data"]) if from_file else own_data)
    usual = _FLAGS | ({"batch_size": 128, "image_size": 32} if digits else {})
    # A loader of one's own has its batch size already, and an optimizer its rate.
    unsaid = (*swept, "lr", "device", *(() if from_file else ("batch_size", "image_size")))
    flags = {k: config.get(k) for k in usual if k not in unsaid and config.get(k) != usual[k]}
    flags["optimizer"] = _OPTIMIZERS.get(config.get("optimizer", "Adam"), "OPTIMIZER")
    flags["loss"] = None if config.get("loss") in (None, "cross_entropy") else "LOSS"
    flags["step"] = "STEP" if config.get("step") else None
    for key in ("val", "loss", "optimizer", "scheduler", "step"):
        if key in named and named[key][0] not in "'\"" and named[key] != "False":
            flags[key] = named[key]
    given = {key.replace("_", "-"): value for key, value in flags.items() if value is not None}
    return words + [f"--{flag} {_word(value)}" for flag, value in given.items()]


def _word(value: Any) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
