"""What a run's exports are called."""

from __future__ import annotations

import re

from perfnb.records.record import Record

_NAME_BYTES = 80


def stem(record: Record) -> str:
    """The run's name and id as one part of a path, on any system."""
    name = record.name.encode(errors="ignore")[:_NAME_BYTES].decode(errors="ignore")
    return "-".join(re.findall(r"\w+", f"{name} {record.id}"))
