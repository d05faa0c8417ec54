"""Lines up the time per module of two runs, even if one of them fused some modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_SHOWN = 6
_MOVED = 0.1
"""Work has moved into a parent if its own time grew by this share of what its children took."""

Change = tuple[str, float, float]
"""A phase or a module, with its seconds in the baseline and in the other group."""


@dataclass
class ModuleTimes:
    own: dict[str, float] = field(default_factory=dict)
    """By label, seconds in a module itself, forward and backward, without its children."""
    parents: dict[str, str] = field(default_factory=dict)


def read(rows: Sequence[Mapping[str, Any]]) -> ModuleTimes:
    """Read a record's module rows, in which a parent comes before its children."""
    found, above = ModuleTimes(), list[str]()
    for at, row in enumerate(rows):
        path = "model" if _is_whole_model(row, rows[at + 1 : at + 2]) else row["path"]
        label = f"{path} ({row['type']})" if path else row["type"]
        del above[row["depth"] :]
        if above and label not in found.own:
            found.parents[label] = above[-1]
        above.append(label)
        found.own[label] = found.own.get(label, 0) + row["own_forward"] + row["own_backward"]
    return found


def _is_whole_model(row: Mapping[str, Any], following: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the row is the root, whose path is a variable's name that may differ by run."""
    return row["depth"] == 0 and any(
        child["depth"] == 1 and not child["path"].startswith(f"{row['path']}.")
        for child in following
    )


def mean(runs: Sequence[tuple[ModuleTimes, float]]) -> ModuleTimes:
    """Average the runs that timed their modules, after multiplying each by its factor."""
    found, timed = ModuleTimes(), [(times, factor) for times, factor in runs if times.own]
    for times, factor in timed:
        for label, seconds in times.own.items():
            if label not in found.own and label in times.parents:
                found.parents[label] = times.parents[label]
            found.own[label] = found.own.get(label, 0) + seconds * factor / len(timed)
    return found


def side_by_side(before: dict[str, float], after: dict[str, float]) -> list[Change]:
    return [(name, before.get(name, 0.0), after.get(name, 0.0)) for name in before | after]


def changes(before: ModuleTimes, after: ModuleTimes) -> list[Change]:
    """Return the largest changes, and the rest as one row, if both sides timed their modules."""
    if not (before.own and after.own):
        return []
    sides, absorbed = (dict(before.own), dict(after.own)), dict[str, list[str]]()
    for side, (mine, theirs) in zip(sides, ((before, after), (after, before)), strict=True):
        for parent, labels in _absorbed(mine, theirs).items():
            side[parent] += sum(side.pop(label) for label in labels)
            absorbed.setdefault(parent, []).extend(labels)
    found = [(_with(name, absorbed.get(name, [])), a, b) for name, a, b in side_by_side(*sides)]
    found.sort(key=lambda change: -abs(change[2] - change[1]))
    if len(found) <= _SHOWN + 1:
        return found
    _, first, second = zip(*found[_SHOWN:], strict=True)
    return [*found[:_SHOWN], (f"{len(first)} other modules", sum(first), sum(second))]


def _absorbed(mine: ModuleTimes, theirs: ModuleTimes) -> dict[str, list[str]]:
    """Return, by parent, the modules of `mine` whose work `theirs` does in the parent itself.

    Fused or compiled layers are never called, so their time counts as their parent's. Shown
    separately, they would seem to cost nothing, under a parent that had become far slower.
    """
    missing: dict[str, list[str]] = {}
    for label in mine.own:
        parent: str | None = label
        while parent is not None and parent not in theirs.own:
            parent = mine.parents.get(parent)
        if parent not in (None, label):
            missing.setdefault(str(parent), []).append(label)
    return {
        parent: labels
        for parent, labels in missing.items()
        if theirs.own[parent] - mine.own[parent] > _MOVED * sum(mine.own[one] for one in labels)
    }


def _with(label: str, absorbed: list[str]) -> str:
    if len(absorbed) < 2:
        return " with ".join([label, *absorbed])
    paths = [one.rpartition(" (")[0] for one in absorbed]
    return f"{label} with {len(paths)} modules, {paths[0]} to {paths[-1]}"
