"""What a reader must know before trusting a comparison, as sentences. Commands are in backticks."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from perfnb.analysis.differences import differing, values
from perfnb.analysis.digest import Digest
from perfnb.analysis.study import Group, Study

_HARDWARE = ("cpu", "cores", "device")
_DATA = ("data", "input_shape", "image_size", "mean", "std")
_HARMLESS = ("seed", "repeats", "log_every", "directions")
"""Settings that may vary among the runs of one group."""
_FLAGS = {
    "plain": False,
    "prefetch": "auto",
    "cache": True,
    "kernels": "auto",
    "precision": "float32",
    "accumulate": 1,
    **dict.fromkeys(("channels_last", "fused", "freeze_gc", "compile"), False),
    "workers": None,
    "threads": None,
    "batch_size": None,
    "image_size": None,
    "epochs": None,
    "steps": None,
    "lr": None,
    "device": None,
}
"""The settings that a sweep can vary, with the values that go without saying."""
_SET_BY_PLAIN = ("prefetch", "cache", "kernels")


def cautions(study: Study) -> list[str]:
    found = [sentence for group in study.groups for sentence in _about(group, study)]
    for what, part, keys in (("hardware", "environment", _HARDWARE), ("data", "config", _DATA)):
        seen = {k: [v for v in values(study.counted, part, k) if v is not None] for k in keys}
        if key := next((key for key in keys if len(seen[key]) > 1), None):
            found.append(
                f"The runs used different {what} ({key}: {_some(map(str, seen[key]))}), which "
                "alone can change their speed."
            )
    if study.counted and study.unit in ("step", "run"):
        found.append(_coarse_unit(study))
    if study.of_benchmarks and study.unmatched:
        labels = _some(f"{case} | {name}" for case, name in study.unmatched)
        found.append(f"Not every benchmark timed these, so they are left out: {labels}.")
    return [*found, *_order(study), *_untested(study)]


def _some(words: Iterable[str]) -> str:
    listed = list(words)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")


def _about(group: Group, study: Study) -> Iterator[str]:
    left_out = [run for run in group.runs if run not in group.counted]
    for status in dict.fromkeys(run.status for run in left_out):
        runs = [run for run in left_out if run.status == status]
        why = "without times" if status == "finished" else status
        error = f" {error}" if (error := _error(runs[-1])) else ""
        yield f"{group.name}: left out {len(runs)} of {len(group.runs)} runs ({why}).{error}"
    if group.counted and (status := group.counted[0].status) != "finished":
        yield f"{group.name} did not finish ({status}); its time is that of the part that ran."
    if not study.of_benchmarks:
        short = sum(not run.seconds[study.unit] > 0 for run in group.counted)
        if short:
            yield f"{group.name}: left out {short} of {len(group.runs)} runs (too short to time)."
    mixed = [key for key in differing(group.counted, "config") if key not in _HARMLESS]
    if mixed:
        yield (
            f"The runs of {group.name} differ among themselves in {_some(mixed)}; give each "
            "set-up its own name, or choose runs by id."
        )


def _error(run: Digest) -> str:
    errors = (timed.error for members in (run.cases or {}).values() for timed in members)
    return (run.error or next(filter(None, errors), "")).partition("\n")[0]


def _coarse_unit(study: Study) -> str:
    if study.unit == "step":
        return "Some runs counted no samples, so this compares the time of a step."
    return (
        "Some runs have too few steps, so this compares wall time, with set-up and warm-up in it."
    )


def _order(study: Study) -> Iterator[str]:
    if study.paired:
        return
    apart = [
        group.name
        for group in study.others
        if study.verdicts[group.name].verdict not in ("untested", "failed")
        and not _interleaved(study.baseline.counted, group.counted)
    ]
    if apart:
        remedy = "`perfnb.bench` with a dict of callables" if study.of_benchmarks else "A sweep"
        yield (
            f"The runs of {_some(apart)} were not interleaved with those of {study.baseline.name}, "
            f"so a change in the machine's load or heat reads as a difference. "
            f"{remedy} interleaves them."
        )
    if study.by_round and study.others:
        yield (
            "With one benchmark on a side its rounds are the sample, so the intervals leave out "
            "how much one run of it differs from the next."
        )


def _interleaved(first: list[Digest], second: list[Digest]) -> bool:
    """Whether the sides took turns at least about half as often as a shuffle would make them."""
    order = sorted([(run.started, 0) for run in first] + [(run.started, 1) for run in second])
    turns = sum(a[1] != b[1] for a, b in itertools.pairwise(order))
    return turns >= max(2, min(len(first), len(second)) / 2)


def _untested(study: Study) -> Iterator[str]:
    groups = [g for g in study.others if study.verdicts[g.name].verdict == "untested"]
    if not groups or not study.baseline.counted:
        return
    groups.insert(0, study.baseline)
    start = "One run on a side cannot tell a change from noise. To test it"
    if command := _sweep(groups):
        yield f"{start}: `{command}`"
        return
    names = [group.counted[0].name for group in groups]
    if len(set(names)) < len(names):
        names = [f"NAME{at + 1}" for at in range(len(names))]
    yield (
        f"{start}, run each five times, in turns and under its own name, and then: "
        f"`perfnb compare {' '.join(map(shlex.quote, names))}`"
    )


def _sweep(groups: list[Group]) -> str | None:
    """The sweep that repeats these runs, where they differ only in one of `train`'s flags."""
    runs = [run for group in groups for run in group.counted]
    config, keys = runs[0].config, differing(runs, "config")
    implied = _SET_BY_PLAIN if any(run.config.get("plain") for run in runs) else ()
    varied = [key for key in keys if key not in (*_HARMLESS, *implied)]
    if any(run.config.get("profile") or "plain" not in run.config for run in runs):
        return None
    if len(varied) != 1 or varied[0] not in _FLAGS or None in values(runs, "config", varied[0]):
        return None
    tuned = [run for run in runs if not run.config["plain"]]
    if any(run.config[key] != _FLAGS[key] for run in tuned for key in implied):
        return None  # `plain` would override them
    built_in = config["model"] in ("convnet", "mlp", "resnet18")
    digits = config["data"] == "digits"
    words = [config["model"] if built_in else "MODEL", "digits" if digits else "DATA"]
    # A loader of one's own has its batch size already, and an optimizer its rate.
    unsaid = (*varied, *implied, "lr", "device", *(() if digits else ("batch_size", "image_size")))
    for key, usual in _FLAGS.items():
        if key not in unsaid and config.get(key) not in (None, usual):
            words.append(f"--{key.replace('_', '-')} {_word(config[key])}")
    choices = ",".join(map(_word, values(runs, "config", varied[0])))
    flag = f"--sweep {varied[0].replace('_', '-')}={choices}"
    return f"perfnb train {' '.join(words)} {flag} --repeats 5"


def _word(value: Any) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
