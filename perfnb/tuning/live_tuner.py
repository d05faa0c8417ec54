"""Drives the search from between the user's steps, and keeps all ranks on the same speed-ups."""

from __future__ import annotations

import math
import pickle
from contextlib import suppress
from typing import Any

from perfnb.loops.interception import Interceptor
from perfnb.recording.recorder import Recorder
from perfnb.trials.isolation import OutOfTime
from perfnb.tuning.in_loop import InLoop, switched_on
from perfnb.tuning.search import Search


class Plans:
    """Rank 0's decisions, in order, through torchrun's store. With one process there is none."""

    def __init__(self, store: Any = None) -> None:
        self._store, self._count = store, 0

    def post(self, plan: Any) -> None:
        self._count += 1
        if self._store is not None:
            self._store.set(f"plan/{self._count}", pickle.dumps(plan))

    def take(self) -> Any:
        """Wait for the next one."""
        self._count += 1
        return pickle.loads(self._store.get(f"plan/{self._count}"))


class Leader:
    """The only process, or rank 0. A plan is the speed-ups to use, and the step they last until."""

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

    def between_steps(self, steps: int) -> None:
        if steps < self._until:
            return
        with self._recorder.aside():
            self._until = steps + next(self._running, math.inf)
            if self._until == math.inf:
                self._interceptor.switch(switched_on(self._search.chosen))
                self._interceptor.may_switch_loaders = False
                self._recorder.announce("")
            self._plans.post((dict(self._interceptor.chosen), self._until))

    def finish(self) -> None:
        """The loop has ended. The search concludes from the blocks that it has."""
        if self._until < math.inf:
            self._bench.has_ended, self._until = True, math.inf
            self._plans.post(({}, math.inf))
            with suppress(StopIteration):
                if self._running.gi_suspended:  # type: ignore[attr-defined]
                    self._running.throw(OutOfTime())
                next(self._running)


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
