"""Offers to put a cell below the report, with another first line above the same code.

A cell's source is kept only in this process. It is never stored with the run, or exported.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from perfnb.records.masking.source import mask_code
from perfnb.records.record import Record

Lines = Callable[[Record], list[tuple[str, str]]]
"""Gives the titles and the commands that suit a finished run."""

_MOST_KEPT = 50


@dataclass(frozen=True)
class Origin:
    """The magic that made a run."""

    body: str
    """The cell under its first line; empty for a script."""
    lines: Lines

    def cell(self, line: str) -> str:
        """Return the whole cell, or nothing if that would copy a secret into the output."""
        cell = f"{line}\n{self.body}".rstrip()
        return cell if mask_code(cell) == cell else ""


_origins: dict[str, Origin] = {}


def remember(run_id: str, origin: Origin) -> None:
    _origins[run_id] = origin
    if len(_origins) > _MOST_KEPT:
        del _origins[next(iter(_origins))]


def origin_of(record: Record) -> Origin | None:
    return _origins.get(record.id)
