"""The actor between a Ray run's ranks and its driver. It is apart so that it loads no torch."""

from __future__ import annotations

import time
from typing import Any


class Mailbox:
    """It runs on the driver's machine, and so shares its clock."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._mail: list[tuple[str, int, Any]] = []
        self._stop = False

    def elapsed(self) -> float:
        return time.time() - self._started

    def post(self, kind: str, rank: int, content: Any) -> bool:
        """Returns whether the ranks are to stop."""
        self._mail.append((kind, rank, content))
        return self._stop

    def take(self) -> list[tuple[str, int, Any]]:
        mail, self._mail = self._mail, []
        return mail

    def stop(self) -> None:
        self._stop = True
