"""Drives the search from between the user's steps, and keeps all ranks on the same speed-ups."""

from __future__ import annotations

import math
import pickle
import time
import warnings
from contextlib import suppress
from datetime import timedelta
from typing import Any

from perfnb.loops.interception import Interceptor
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record
from perfnb.trials.interleaving import describe
from perfnb.trials.isolation import OutOfTime
from perfnb.tuning.in_loop import InLoop, switched_on
from perfnb.tuning.search import Search

Plan = tuple[dict[str, Any], float]
"""The speed-ups to use, and the step that they last until."""
_STOCK: Plan = {}, math.inf
_PATIENCE = timedelta(seconds=60)
"""Rank 0 may itself be waiting for this rank, as with uneven inputs, so a wait must end."""


class Plans:
    """Rank 0's decisions, in order, through torchrun's store. With one process there is none.

    A rank that has waited too long posts a plan of its own, which is to stop tuning. The first
    plan to arrive counts, so all ranks agree either way.
    """

    def __init__(self, store: Any = None) -> None:
        self._store, self._count = store, 0

    def post(self, plan: Plan) -> Plan:
        """Return the plan that counts."""
        self._count += 1
        if self._store is None:
            return plan
        return pickle.loads(self._store.compare_set(f"plan/{self._count}", b"", pickle.dumps(plan)))

    def take(self) -> Plan:
        """Wait for the next one."""
        with suppress(RuntimeError):  # torch's error for a timeout depends on the kind of store
            self._store.wait([f"plan/{self._count + 1}"], _PATIENCE)
        return self.post(_STOCK)

    def lead(self) -> None:
        if self._store is not None:
            self._store.set("led", "")

    def post_result(self, record: Record) -> None:
        if self._store is not None:
            self._store.set("result", pickle.dumps(record))

    def take_result(self) -> Record | None:
        """Wait until rank 0's block has ended. None if it has not begun one."""
        if not self._store.check(["led"]):
            return None
        while not self._store.check(["result"]):
            time.sleep(0.02)
        return pickle.loads(self._store.get("result"))


class Leader:
    """The only process, or rank 0."""

    def __init__(
        self,
        search: Search,
        bench: InLoop,
        interceptor: Interceptor,
        recorder: Recorder,
        plans: Plans,
    ) -> None:
        self._search, self._bench, self._interceptor = search, bench, interceptor
        self._recorder, self._plans = recorder, plans
        self._running = search.run()
        self._until: float = 2  # the first steps are warm-up, and show which objects train
        plans.lead()

    def between_steps(self, steps: int) -> None:
        if steps < self._until:
            return
        with self._recorder.aside():
            wanted = self._plan(steps)
            if (plan := self._plans.post(wanted)) != wanted:
                self._warn("another rank could not wait for rank 0")
                self._end_search()
                self._interceptor.switch(plan[0])
            self._until = plan[1]
            if self._until == math.inf:
                self._interceptor.may_switch_loaders = False
                self._recorder.announce("")

    def _plan(self, steps: int) -> Plan:
        try:
            if (until := steps + next(self._running, math.inf)) == math.inf:
                self._interceptor.switch(switched_on(self._search.chosen))
        except Exception as error:  # noqa: BLE001 - a failed search must not end the training
            self._warn(describe(error))
            self._interceptor.switch({})
            return _STOCK
        return dict(self._interceptor.chosen), until

    def finish(self) -> None:
        """The loop has ended. The search concludes from the blocks that it has."""
        if self._until < math.inf:
            self._until = math.inf
            self._plans.post(_STOCK)
            self._end_search()

    def _end_search(self) -> None:
        self._bench.has_ended = True
        try:
            with suppress(StopIteration):
                if self._running.gi_suspended:  # type: ignore[attr-defined]
                    self._running.throw(OutOfTime())
                next(self._running)
        except Exception as error:  # noqa: BLE001 - it must not hide how the user's code ended
            self._warn(describe(error))

    def _warn(self, why: str) -> None:
        warnings.warn(f"perfnb stopped tuning, and left the loop as it is: {why}", stacklevel=1)


class Follower:
    """Any other rank. It switches at the same steps as rank 0."""

    def __init__(self, interceptor: Interceptor, recorder: Recorder, plans: Plans) -> None:
        self._interceptor, self._recorder, self._plans = interceptor, recorder, plans
        self._until: float = 2

    def between_steps(self, steps: int) -> None:
        if steps >= self._until:
            with self._recorder.aside():
                chosen, self._until = self._plans.take()
                self._interceptor.switch(chosen)

    def finish(self) -> None:
        while self._until < math.inf:
            _, self._until = self._plans.take()
