"""The colours and labels of a trace, and its picture of the host's and the GPU's lanes."""

from __future__ import annotations

import html
import itertools

import numpy as np

from perfnb.records.trace_summary import TraceSummary
from perfnb.views.charts import BLUE, GREEN, GREY, ORANGE, PHASE_COLORS, RED
from perfnb.views.svg import ticks

_GOLD, _PINK, _TEAL = "#c9a227", "#dd6fb0", "#35b5c9"
WORK_COLORS = {
    **{phase: PHASE_COLORS[phase] for phase in ("data", "forward", "backward", "optimizer")},
    "other": GREY,
    "waiting": _PINK,
    "communication": "#a9744f",
    "copy": _TEAL,
}
WORK_LABELS = {"waiting": "host blocked by the GPU", "copy": "copy to or from the host"}
IDLE_COLORS = {
    "input": ORANGE,
    "launch": RED,
    "sync": _PINK,
    "transfer": _TEAL,
    "other": _GOLD,
    "queued": GREY,
}
SHARE_COLORS = {"busy": GREEN, **IDLE_COLORS}
SHARE_LABELS = {
    "busy": "busy",
    "input": "waiting for input",
    "launch": "waiting for launches",
    "sync": "drained by a sync",
    "transfer": "held up by a copy",
    "other": "other host code",
    "queued": "between queued kernels",
}

_WIDTH, _LEFT, _RIGHT, _TOP, _LANE, _GAP, _BOTTOM = 1050, 70, 20, 16, 26, 5, 20


def colors_of(lane: str) -> dict[str, str]:
    return IDLE_COLORS if lane.endswith("idle") else WORK_COLORS


def draw_lanes(summary: TraceSummary) -> str:
    """An SVG image. Each column of a lane is stacked by how its time divides."""
    picture = summary.picture
    lanes, seconds, first_step = picture["lanes"], picture["seconds"], summary.first_step
    width, floor = _WIDTH - _LEFT - _RIGHT, _TOP + len(lanes) * (_LANE + _GAP)
    parts = []
    for row, (lane, activities) in enumerate(lanes.items()):
        top = _TOP + row * (_LANE + _GAP)
        columns = len(next(iter(activities.values())))
        parts.append(
            f'<text x="{_LEFT - 8}" y="{top + _LANE / 2 + 4}" text-anchor="end" font-size="11.5">'
            f'{html.escape(lane)}</text><rect x="{_LEFT}" y="{top}" width="{width}" '
            f'height="{_LANE}" fill-opacity=".13"/><g transform="translate({_LEFT} {top + _LANE}) '
            f'scale({width / columns:.5f} {-_LANE / 100})">{_stacked(lane, activities)}</g>'
        )
    edges = [_LEFT + width * edge / seconds for edge in picture["edges"]]
    for number, (left, right) in enumerate(itertools.pairwise(edges)):
        parts.append(f'<path d="M{left:.1f} 3V{floor}" stroke="{GREY}" stroke-dasharray="3 2"/>')
        if right - left > 44:
            parts.append(f'<text x="{left + 4:.1f}" y="11">step {first_step + number}</text>')
    unit, name = (1, "s") if seconds >= 5 else (1e3, "ms")
    for tick in ticks(0, seconds * unit, most=10):
        x = _LEFT + width * tick / (seconds * unit)
        parts.append(
            f'<text x="{x:.1f}" y="{floor + 11}" text-anchor="middle">{tick:,g} {name}</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {floor + _BOTTOM}" '
        f'font-family="sans-serif" font-size="10.5" fill="{GREY}">{"".join(parts)}</svg>'
    )


def _stacked(lane: str, activities: dict[str, list[int]]) -> str:
    """The highest layer is drawn first and reaches the floor, so that no seams show."""
    heights = np.minimum(100, np.cumsum(list(activities.values()), axis=0))
    below = np.vstack([np.zeros_like(heights[0]), heights[:-1]])
    paths = []
    for activity, tops, floors in reversed(list(zip(activities, heights, below, strict=True))):
        levels = np.where(tops > floors, tops, 0).tolist()
        outline = "".join(f"V{y}h{len(list(run))}" for y, run in itertools.groupby(levels))
        color = colors_of(lane).get(activity, BLUE)
        paths.append(f'<path d="M0 0{outline}V0Z" fill="{color}" shape-rendering="crispEdges"/>')
    return "".join(paths)
