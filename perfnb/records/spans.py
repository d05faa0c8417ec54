"""What the spans of a record are called, and their compact form in diagnosis.json."""

from __future__ import annotations

from typing import Any

Span = tuple[str, str, float, float]
"""Thread, name, start and seconds."""

TRAINING = "training"
"""In place of the name of the thread that trains."""
STEP_END = "step"
"""A span of no length on that thread. The nth of them ends step n."""
OPENING = "opening the view"
"""Under `profile`, what comes before the run's wall time begins to count."""

MAX_TRAINING_SPANS = 10_000
"""A run keeps that thread's first spans: those of about a thousand steps."""
MAX_OTHER_SPANS = 20_000
"""And this many of all other threads together."""


def microseconds(start: float, seconds: float) -> tuple[int, int]:
    """Start and end. Ends are rounded, not lengths, so that spans that touch never overlap."""
    return round(start * 1e6), round((start + seconds) * 1e6)


def encode(spans: list[Span]) -> dict[str, Any]:
    labels: dict[tuple[str, str], int] = {}
    rows: list[int] = []
    for thread, name, start, seconds in spans[:]:  # a thread may still be adding to them
        began, ended = microseconds(start, seconds)
        rows += labels.setdefault((thread, name), len(labels)), began, ended - began
    return {"labels": list(labels), "rows": rows}


def decode(content: dict[str, Any]) -> list[Span]:
    labels = [(str(thread), str(name)) for thread, name in content["labels"]]
    return [
        (*labels[label], began / 1e6, length / 1e6)
        for label, began, length in zip(*[iter(content["rows"])] * 3, strict=True)
    ]
