"""The result of `doctor`, and how one check becomes a row of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from typing import Any

import pandas as pd

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
OUT_OF_TIME = "time ran out; what has been compiled is cached, so run doctor again"

Check = Callable[[], str | None]
"""Returns a remark if it passes, raises `Skip` if it cannot run, and else has failed."""


class Skip(Exception):
    """Says why a check cannot run here."""


@dataclass(frozen=True)
class Row:
    check: str
    status: str
    seconds: float = 0.0
    detail: str = ""


@dataclass(frozen=True)
class Checkup:
    """What `doctor` returns."""

    versions: dict[str, Any]
    rows: list[Row]

    def __repr__(self) -> str:
        return f"<Checkup: {self.summary}>"

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not any(row.status == FAILED for row in self.rows)

    @property
    def summary(self) -> str:
        statuses = [row.status for row in self.rows]
        return ", ".join(f"{statuses.count(word)} {word}" for word in (PASSED, FAILED, SKIPPED))

    @property
    def table(self) -> pd.DataFrame:
        """By check: its `status`, `seconds` and `detail`."""
        columns = [field.name for field in fields(Row)]
        return pd.DataFrame(map(astuple, self.rows), columns=columns).set_index("check")


def run_check(name: str, check: Check) -> Row:
    began = time.perf_counter()
    try:
        status, detail = PASSED, check() or ""
    except Skip as why:
        status, detail = SKIPPED, str(why)
    except Exception as error:  # noqa: BLE001 - any error is this check's result
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        status, detail = FAILED, kind + " ".join(str(error).split())[:300]
    return Row(name, status, time.perf_counter() - began, detail)


def require(condition: Any, failure: str) -> None:
    """Like `assert`, but `python -O` keeps it."""
    if not condition:
        raise AssertionError(failure)
