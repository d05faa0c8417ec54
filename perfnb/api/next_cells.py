"""The commands that act on a run's findings, for its report to offer."""

from __future__ import annotations

from typing import Any

from perfnb.analysis.calls import with_changes
from perfnb.api.user_block import Caller
from perfnb.options import EFFECTS, OFF
from perfnb.records.record import Record
from perfnb.speedups.registry import SPEEDUPS


def next_lines(caller: Caller, keywords: dict[str, Any], record: Record) -> list[tuple[str, str]]:
    """Return titles and first lines. `keywords` are those of the command that made the run."""
    if record.kind == "tune" or not record.steps:
        return []
    wanted: dict[str, Any] = {}
    for finding in reversed(record.findings):  # so that the largest has the last word
        wanted |= finding.speedups
    effects = {SPEEDUPS[name].effect.value for name in wanted}
    trial = {key: keywords[key] for key in ("steps", "seconds") if keywords.get(key)}
    if allow := tuple(effect for effect in EFFECTS if effect in effects):
        trial["allow"] = allow
    lines = [("Try speed-ups, and measure the gain", caller.line("tune", "autotune", trial))]
    if any(record.config.get(name) != value for name, value in wanted.items()):
        given = {key: value for key, value in keywords.items() if key in OFF or key == "plain"}
        line = caller.line("train", "faster", {**given, **with_changes(given, wanted)})
        lines.append(("Or apply the findings' speed-ups", line))
    return lines
