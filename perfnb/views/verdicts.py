"""Formats and draws verdicts, for all views."""

from __future__ import annotations

import math

from rich.text import Text

from perfnb.analysis.compare.verdict import Verdict
from perfnb.views import markup, units
from perfnb.views.charts import BLUE, GREEN, GREY, ORANGE, RED

_COLORS = {"faster": GREEN, "slower": RED, "failed": RED, "equivalent": BLUE, "untested": ORANGE}


def color(word: str) -> str:
    """A verdict with a caveat is orange, so that it does not look like good news."""
    return ORANGE if "," in word else _COLORS.get(word, GREY)


def badge(word: str) -> str:
    style = f"padding:1px 8px;border-radius:9px;border:1px solid {color(word)};color:{color(word)}"
    return f'<span style="{style}">{word}</span>' if word else ""


def colored(word: str) -> Text:
    return Text(word, color(word))


def time(seconds: float) -> str:
    """Format with three digits, since `units.duration` would round a small difference away."""
    if math.isnan(seconds):
        return units.MISSING
    for scale, unit in ((1e9, "ns"), (1e6, "µs"), (1e3, "ms"), (1, "s")):
        if abs(seconds) * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}" if seconds else "0"
    return f"{seconds:,.0f} s"


def _ratio(value: float, decimals: int | None = None) -> str:
    if decimals is None and not 0.1 <= value < 9.995:
        return units.number(value)
    # Near 1 a third decimal decides on which side of it the value lies.
    return f"{value:.{decimals or (3 if 0 < abs(value - 1) < 0.005 else 2)}f}"


def speedup(verdict: Verdict, decimals: int | None = None) -> str:
    return "" if math.isnan(verdict.speedup) else f"{_ratio(verdict.speedup, decimals)}×"


def interval(verdict: Verdict, decimals: int | None = None) -> str:
    low, high = verdict.low, verdict.high
    if math.isnan(low) or verdict.verdict == "baseline":
        return ""
    if high > 100 * low and low <= 1 <= high:
        return "too noisy"
    return f"{_ratio(low, decimals)} to {_ratio(high, decimals)}"


def reach(verdicts: list[Verdict]) -> float:
    """Return the log speed-up at the ends of an axis that has room for all these verdicts."""
    known = [v for v in verdicts if not math.isnan(v.speedup)]
    points = max((abs(math.log(v.speedup)) for v in known), default=0)
    ends = max((abs(math.log(e)) for v in known for e in (v.low, v.high) if e > 0), default=0)
    return 1.08 * max(0.06, points, min(ends, 2 * points + 0.3))


def whisker(verdict: Verdict, reach: float, margin: float) -> str:
    """Draw the speed-up and its interval on a log axis, over a band as wide as the margin."""

    def at(ratio: float) -> float:
        return 50 + 50 * max(-1, min(1, math.log(max(ratio, 1e-300)) / reach))

    def layer(left: float, width: str, height: int, fill: str, more: str = "") -> str:
        # Layers are stacked by a negative margin: an untrusted notebook strips `position`.
        return (
            f'<div style="height:18px;margin:-18px 0 0 {left:.2f}%;width:{width}">'
            f'<div style="height:{9 - height // 2}px"></div>'
            f'<div style="height:{height}px;background-color:{fill};{more}"></div></div>'
        )

    def span(low: float, high: float, height: int, fill: str) -> str:
        return layer(at(low), f"{max(0.4, at(high) - at(low)):.2f}%", height, fill)

    fill = color(verdict.verdict)
    parts = ['<div style="height:18px"></div>', span(1 / (1 + margin), 1 + margin, 18, markup.RULE)]
    if verdict.low < verdict.high:
        parts.append(span(verdict.low, verdict.high, 2, fill))
    if not math.isnan(verdict.speedup):
        dot = "width:8px;margin-left:-4px;border-radius:4px"
        parts.append(layer(at(verdict.speedup), "8px", 8, fill, dot))
    return "".join(parts)
