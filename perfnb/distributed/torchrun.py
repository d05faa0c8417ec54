"""One run from all the processes that torchrun has started.

Records travel to rank 0 through torchrun's own key-value store. That needs no shared disk, no
process group and no collective call, so it cannot disturb a user's own, or wait for a dead rank.
"""

from __future__ import annotations

import os
import secrets
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from perfnb.distributed.collectives import RankLost, Ranks, backend_for
from perfnb.distributed.collector import Collector
from perfnb.distributed.messages import Sender, make_rank_record
from perfnb.distributed.sharding import Sharding
from perfnb.distributed.termination import Termination
from perfnb.distributed.wait_timing import WaitTimer
from perfnb.memory.streams import checked_device
from perfnb.options import Options
from perfnb.recording.recorder import Listener, Recorder
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.training.job import Job, make_job

_WAIT_SECONDS = {"finished": 30.0, "interrupted": 3.0, "failed": 1.0}
"""Seconds that rank 0 waits for the others to end, by its own status."""

_MEETING_SECONDS = 30

_begun: Counter[str] = Counter()


class Launch:
    """One run under torchrun. The Nth run of a `kind` on each rank belongs to the same whole."""

    def __init__(self, kind: str) -> None:
        _begun[kind] += 1
        shared, self.rank, self.size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store: Any = dist.PrefixStore(f"perfnb/{attempt}/{kind}/{_begun[kind]}", shared)
        self._posted = 0
        self._taken = [0] * self.size

    @contextmanager
    def job(self, options: Options, recorder: Recorder) -> Iterator[Job]:
        """This rank's part of the job that `train`'s keywords describe."""
        model, device = options.model, options.device
        if isinstance(model, DistributedDataParallel):
            model = model.module
        if str(device) == "cuda" or (str(device) == "auto" and torch.cuda.is_available()):
            device = f"cuda:{os.environ['LOCAL_RANK']}"  # each rank on a machine has its own
        device = checked_device(device)
        with self._group(backend_for(device.type)) as group:
            ranks = Ranks(group)
            sharding = Sharding(ranks, same_data=False, workers=options.workers)
            job = make_job(replace(options, model=model, device=device), sharding)
            sharding.join(job, recorder)
            yield job
            sharding.leave()

    def _meet(self) -> None:
        """Wait for all ranks to call `train`, and warn if one is late."""
        self.store.set(f"here/{self.rank}", "")
        deadline = time.monotonic() + _MEETING_SECONDS
        for rank in range(self.size):
            while not self.store.check([f"here/{rank}"]):
                if time.monotonic() > deadline:
                    warnings.warn(
                        f"Waiting for rank {rank}: under torchrun every rank must call train.",
                        stacklevel=1,
                    )
                    return
                time.sleep(0.02)

    @contextmanager
    def _group(self, backend: str) -> Iterator[Any]:
        self._meet()
        group, hook = None, sys.excepthook
        if dist.is_initialized():
            group = dist.new_group(backend=backend)
        else:
            meeting = dist.PrefixStore("group", self.store)
            dist.init_process_group(backend, store=meeting, rank=self.rank, world_size=self.size)
        try:
            yield group
        finally:
            dist.destroy_process_group(group)
            sys.excepthook = hook  # torch wraps it at each start, adding a line prefix

    @contextmanager
    def recording(
        self, recorder: Recorder, listeners: Callable[[], list[Listener]]
    ) -> Iterator[Record]:
        """Run the recorder. Rank 0 gets the whole run, and any other rank its own part."""
        record = recorder.record
        recorder.describe(run_id=self.store.compare_set("id", "", record.id).decode())
        shown = record
        if self.rank == 0:
            self.store.set("open", "")
            shown = Record(record.name, record.id, record.started, kind=record.kind)
            make_rank_record(record)
            collector = Collector(shown, self.size, listeners(), lead=record)
            collector.update()
            recorder.listen(_Lead(collector, self))
        else:
            recorder.listen(_Follower(record, self))
        with ExitStack() as stack:
            termination = stack.enter_context(Termination())
            stack.enter_context(recorder.running())
            stack.callback(termination.disarm)
            yield shown

    def timing_waits(self, recorder: Recorder) -> AbstractContextManager[None]:
        return WaitTimer(recorder).timed()

    def post(self, message: bytes) -> None:
        with suppress(dist.DistError):  # training can go on without the store's host
            self.store.set(f"{self.rank}/{self._posted}", message)
        self._posted += 1

    def mail(self) -> Iterator[tuple[int, bytes]]:
        with suppress(dist.DistError):
            for rank in range(1, self.size):
                while self.store.check([key := f"{rank}/{self._taken[rank]}"]):
                    yield rank, self.store.get(key)
                    self._taken[rank] += 1
                    self.store.delete_key(key)

    def is_open(self) -> bool:
        """Whether rank 0 is recording this run."""
        with suppress(dist.DistError):
            return bool(self.store.check(["open"]))
        return False

    def shut(self) -> None:
        with suppress(dist.DistError):
            self.store.delete_key("open")


class _Follower(Sender):
    def __init__(self, record: Record, launch: Launch) -> None:
        super().__init__(record, launch.post)
        self._launch = launch

    def close(self, record: Record) -> None:
        is_collected = self._launch.is_open()
        self.update(record)
        if not is_collected and record.status == "finished":  # rank 0 is not being profiled
            record.id = secrets.token_hex(4)
            StoreWriter(store.home()).close(record)


class _Lead:
    """Rank 0's listener."""

    interval = 0.5

    def __init__(self, collector: Collector, launch: Launch) -> None:
        self._collector, self._launch = collector, launch

    def update(self, record: Record) -> None:
        self._collector.take(self._launch.mail())
        self._collector.update()

    def close(self, record: Record) -> None:
        collector, deadline = self._collector, time.monotonic() + _WAIT_SECONDS[record.status]
        try:
            collector.take(self._launch.mail())
            while collector.unfinished() and time.monotonic() < deadline:
                time.sleep(0.02)
                collector.take(self._launch.mail())
            self._launch.shut()
            collector.take(self._launch.mail())
        finally:
            collector.close(*_outcome(collector))


def _outcome(collector: Collector) -> tuple[str, str | None]:
    """Return the whole run's status and error, taken from the rank that caused the failure."""
    ranks = collector.whole.ranks
    failed = [(rank, own.error or "") for rank, own in enumerate(ranks) if own.status == "failed"]
    causes = [(rank, error) for rank, error in failed if not _is_consequence(error)]
    if causes:
        return "failed", f"Rank {causes[0][0]}: {causes[0][1]}"
    if any(own.status == "interrupted" for own in ranks):
        return "interrupted", None
    if failed and (silent := collector.unfinished()):
        return "failed", f"Rank {silent[0]} died without a word; torchrun's output says how."
    return ("failed", failed[0][1].partition(": ")[2]) if failed else ("finished", None)


def _is_consequence(error: str) -> bool:
    kind, _, message = error.partition(": ")
    return kind.endswith(RankLost.__name__) or "gloo/transport" in message
