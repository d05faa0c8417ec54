"""The command `doctor`."""

from __future__ import annotations

from typing import Any

import perfnb
from perfnb.commands.arguments import Command, switch
from perfnb.errors import PerfnbError


class CheckFailed(PerfnbError):
    exit_status = 1


def _call(keywords: dict[str, Any]) -> Any:
    result = perfnb.doctor(**keywords)
    if not result.passed:
        failed = "; ".join(row.check for row in result.rows if row.status == "failed")
        raise CheckFailed(f"These checks failed: {failed}. Paste doctor's table into a bug report.")
    return result


DOCTOR = Command(
    "check that perfnb computes and measures rightly on this machine",
    (switch("display", "show progress and the table: on"),),
    call=_call,
)
