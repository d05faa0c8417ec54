"""Formats numbers, times and sizes for display."""

from __future__ import annotations

import math

MISSING = "–"


def number(value: float) -> str:
    if not math.isfinite(value):
        return str(value)
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def duration_or_dash(seconds: float | None) -> str:
    return duration(seconds) if seconds else MISSING


def count(amount: int | None, noun: str) -> str:
    return f"{amount} {noun}{'s' * (amount != 1)}"


def split_path(path: str) -> tuple[str, str]:
    """Split a module's path into its owner and its own name, which is more than a number."""
    parts = path.split(".")
    at = max((at for at, part in enumerate(parts) if not part.isdigit()), default=0)
    return ".".join(parts[:at]), ".".join(parts[at:])


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 999.5e6 else f"{number(nbytes / 1e6)} MB"


def metric(name: str, value: float, highest: float = 0.0) -> str:
    """An accuracy whose `highest` value is above 1 was logged in percent, and is shown as it is."""
    is_share = name.rpartition("/")[2] in ("accuracy", "top5") and 0 <= value <= 1
    return f"{value:.1%}" if is_share and highest <= 1 else number(value)
