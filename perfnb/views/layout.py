"""Columns that fit any width without a style sheet, which an untrusted notebook would strip.

Where a sanitiser also strips a newer CSS value, the older one before it still applies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    html: str
    width: int
    """The pixels that it needs. Spare room is shared out in proportion."""
    style: str = "text-align:right;white-space:nowrap;flex-shrink:0"


def row(*groups: Sequence[Cell], style: str = "") -> str:
    """Render a table's row, whose groups of cells go onto lines of their own if room is short."""

    def cell(one: Cell) -> str:
        box = f"display:inline-block;vertical-align:middle;width:{one.width}px;min-width:0"
        return f'<div style="{box};flex:{one.width} 1 auto;{one.style}">{one.html}</div>'

    def group(cells: Sequence[Cell]) -> str:
        width = sum(one.width for one in cells)
        box = f"display:inline-block;display:flex;align-items:center;flex:{width} 1 {width}px"
        return f'<div style="{box};min-width:0">{"".join(map(cell, cells))}</div>'

    body = "".join(group(cells) for cells in groups if cells)
    return f'<div style="display:flex;flex-wrap:wrap;padding:2px 0;{style}">{body}</div>'


def column(count: int, least: int) -> str:
    """Return the style of one of `count` equal columns, or of fewer if each needs `least` px."""
    width = f"{99.9 / count:.2f}%"
    fitted = width
    for columns in range(count, 1, -1):  # the middle term is far outside the two bounds
        fitted = f"clamp({fitted}, ({columns * least}px - 100%) * 999, {99.9 / (columns - 1):.2f}%)"
    return (
        f"display:inline-block;vertical-align:top;box-sizing:border-box;width:{width};"
        f"width:{fitted};min-width:{min(least - 1, 300)}px;min-width:min({least - 1}px, 99%)"
    )
