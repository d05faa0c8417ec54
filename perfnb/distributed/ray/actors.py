"""Two small actors, kept in their own module so that their processes do not import torch."""

from __future__ import annotations

import asyncio
import time
from typing import Any


class Mailbox:
    """Carries messages from the ranks to the driver. It runs on the driver's machine and clock."""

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


class Gate:
    """Keeps a reader a few batches ahead of its consumer.

    Ray Data's own backpressure does not hold a running generator once the next step is blocked,
    and would spill a whole data set to disk.
    """

    def __init__(self) -> None:
        self._allowed = 0
        self._raised = asyncio.Event()

    async def allow(self, batches: int) -> None:
        self._allowed = max(self._allowed, batches)
        self._raised.set()

    async def more_than(self, batches: int) -> int:
        while self._allowed <= batches:
            self._raised.clear()
            await self._raised.wait()
        return self._allowed
