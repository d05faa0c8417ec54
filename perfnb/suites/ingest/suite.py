"""Times each case: a short first epoch for start-up and memory, and then one epoch per round."""

from __future__ import annotations

import math
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from perfnb.data.images.decoder import BadImage, kernel
from perfnb.distributed.ray.cluster import check_address
from perfnb.recording.cores import available_cores
from perfnb.recording.recorder import Recorder
from perfnb.suites.ingest import samples
from perfnb.suites.ingest.contenders import BATCH_SIZE, Contender, Setup
from perfnb.suites.ingest.plan import Plan, file_sizes
from perfnb.suites.ingest.process import Process
from perfnb.trials.interleaving import Trials
from perfnb.trials.state import State
from perfnb.trials.timing import add_candidates, add_round, begin_case

STOCK, OURS, RAY = "DataLoader with Pillow", "perfnb.images", "Ray Data"
MOST_ROUNDS, CASE_SECONDS = 5, 30
"""Unless `repeats` is given, a case runs as many rounds as fit in this time, at least one."""
_SEARCH_ROUNDS = 2


def worker_counts() -> list[int]:
    cores = available_cores()
    return sorted({cores // 2, cores, math.ceil(1.5 * cores), 2 * cores})


def best_workers(setup: Setup, process: Process) -> int:
    """Find the DataLoader's fastest number of workers, with no consumer."""
    setups = {str(n): replace(setup, stock_workers=n, consumer="nothing") for n in worker_counts()}
    trials = Trials(setups, State())

    def trial(name: str) -> float:
        return process.epoch(setups[name])[0]

    trials.warm_up(trial)
    for _ in range(_SEARCH_ROUNDS):
        trials.round(trial)
    return int(min(setups, key=lambda name: min(trials.times[name])))


class Suite:
    def __init__(
        self, plan: Plan, repeats: int | None, device: torch.device, recorder: Recorder
    ) -> None:
        self._plan, self._repeats, self._device, self._recorder = plan, repeats, device, recorder
        self._workers: dict[int, int] = {}
        """The fastest number of workers, by the epoch size that it was found with."""

    def run(self) -> None:
        kernel()  # compiled once here, so that no case's first batch waits for that
        plan = self._plan
        for count in plan.epoch_sizes:
            for per_file in file_sizes(count):
                case = f"{count:,} images, {per_file:,} a file"
                begin_case(self._recorder, case)
                with tempfile.TemporaryDirectory(prefix="perfnb-") as folder:
                    samples.write(plan.samples(count), per_file, Path(folder))
                    self._run_case(case, folder, count)
        if plan.own is not None:
            count = min(plan.epoch_sizes[-1], len(plan.own.catalog))
            begin_case(self._recorder, case := f"{count:,} images, where they are")
            self._run_case(case, plan.own.path, count)

    def _run_case(self, case: str, path: str, count: int) -> None:
        plan = self._plan
        setup = Setup(path, count, plan.max_bytes, None, plan.consumer, str(self._device))
        try:
            with ExitStack() as stack:
                self._time(case, setup, stack)
        except BadImage as error:
            raise plan.explain(error, count) from None

    def _time(self, case: str, setup: Setup, stack: ExitStack) -> None:
        processes = {name: stack.enter_context(closing(Process())) for name in (STOCK, OURS)}
        on_ray = None if self._plan.ray is None else self._joined(self._plan.ray, setup, stack)
        for process in processes.values():
            process.wait_until_ready()
        setups = {STOCK: replace(setup, stock_workers=self._best_workers(setup)), OURS: setup}
        first = {name: process.first_epoch(setups[name]) for name, process in processes.items()}
        epochs = {name: partial(process.epoch, setups[name]) for name, process in processes.items()}
        if on_ray is not None:
            epochs[RAY], first[RAY] = partial(on_ray.epoch), on_ray.epoch()
        entries: dict[str, dict[str, Any]] = {}
        for name, (_, wait) in first.items():
            about = {"case": case, "name": name, "role": "candidate", "bytes": 0, "workers": None}
            measured = {"images": setup.count, "first_batch": wait, "peak_bytes": None, "rounds": 0}
            entries[name] = about | measured
        entries[STOCK].update(role="baseline", workers=setups[STOCK].stock_workers)
        add_candidates(self._recorder, entries.values())
        add_round(self._recorder, case, 0, {name: seconds for name, (seconds, _) in first.items()})
        self._recorder.timeline.switch("other")
        trials, began = Trials(epochs, State()), time.perf_counter()
        for turn in range(1, (self._repeats or MOST_ROUNDS) + 1):
            add_round(self._recorder, case, turn, trials.round(lambda name: epochs[name]()[0]))
            for name, entry in entries.items():
                entry["rounds"] = turn
                entry["peak_bytes"] = processes[name].peak_bytes if name in processes else None
            self._recorder.tick()
            with_another = (time.perf_counter() - began) * (turn + 1) / turn
            if self._repeats is None and with_another > CASE_SECONDS:
                break

    def _joined(self, address: str, setup: Setup, stack: ExitStack) -> Contender:
        check_address(address)  # first, since the import below needs Ray
        from perfnb.distributed.ray.data import on_cluster

        batches = stack.enter_context(on_cluster(address, setup.images()))
        with torch.random.fork_rng([]):
            return Contender(setup, batches)

    def _best_workers(self, setup: Setup) -> int:
        count = min(setup.count, 8 * BATCH_SIZE * available_cores())
        if count not in self._workers:
            with closing(Process()) as process:
                process.wait_until_ready()
                self._workers[count] = best_workers(replace(setup, count=count), process)
        return self._workers[count]
