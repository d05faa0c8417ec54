"""`doctor`'s result, as plain text in a notebook too, for pasting into a bug report."""

from __future__ import annotations

from rich.text import Text

from perfnb.records.checkup import FAILED, PASSED, Checkup
from perfnb.views import terminal

_COLORS = {PASSED: "green", FAILED: "bold red"}


def print_checkup(result: Checkup) -> None:
    width = max(len(row.check) for row in result.rows)
    lines = [Text(f"{name:<11}{version}") for name, version in result.versions.items()]
    lines += [Text(), Text(f"{'check':<{width}}  {'status':<7}  seconds", "dim")]
    for row in result.rows:
        status = f"{row.status:<7}", _COLORS.get(row.status, "")
        rest = f"  {row.seconds:7.1f}  {row.detail}".rstrip()
        lines.append(Text.assemble(f"{row.check:<{width}}  ", status, rest))
    lines += [Text(), Text(result.summary, "bold")]
    terminal.console().print(Text("\n").join(lines), soft_wrap=True)
