"""Receives the ranks' messages, and passes the merged run to the store and the view."""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterable
from contextlib import ExitStack

from perfnb.distributed import messages
from perfnb.distributed.merging import Merger
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.recording.recorder import Listener
from perfnb.records.record import Record


class Collector:
    def __init__(
        self, whole: Record, size: int, listeners: list[Listener], lead: Record | None = None
    ) -> None:
        """`lead` is rank 0's record, if that is in this process."""
        whole.ranks = [Record(whole.name, weights=array("d")) for _ in range(size)]
        whole.ranks[0] = lead or whole.ranks[0]
        self.whole = whole
        self._merger = Merger(whole)
        self._due = dict.fromkeys(listeners, 0.0)

    def unfinished(self) -> list[int]:
        """The ranks that have begun and not yet ended."""
        ranks = enumerate(self.whole.ranks)
        return [rank for rank, own in ranks if own.environment and own.status == "running"]

    def take(self, mail: Iterable[tuple[int, bytes]]) -> None:
        for rank, message in mail:
            messages.receive(self.whole.ranks[rank], message)

    def update(self) -> None:
        with interrupts_deferred():
            self._merger.merge()
            for listener, due in self._due.items():
                if due <= time.perf_counter():
                    listener.update(self.whole)
                    # Aim early, or a caller with the same interval would miss every other update.
                    self._due[listener] = time.perf_counter() + 0.8 * listener.interval

    def close(self, status: str, error: str | None) -> None:
        whole = self.whole
        with interrupts_deferred(), ExitStack() as closing:
            for listener in reversed(self._due):
                closing.callback(listener.close, whole)
            whole.status, whole.error = status, error
            self._merger.finish()
            for rank in self.unfinished():
                whole.ranks[rank].status = "interrupted" if status != "failed" else "crashed"
            for own in whole.ranks:
                own.status = own.status if own.environment else "absent"
            partly = [
                str(rank)
                for rank, own in enumerate(whole.ranks)
                if rank not in self._merger.counted or own.status != "finished"
            ]
            if partly and status == "finished":
                whole.notes["missing"] = (
                    f"Not profiled, or not for as long as rank 0: rank {', '.join(partly)}. The "
                    "samples and metrics are only those that were recorded beside rank 0's."
                )
