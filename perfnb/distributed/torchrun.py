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
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from perfnb.distributed.collectives import RankLost, Ranks, backend_for
from perfnb.distributed.gathering import Gathering
from perfnb.distributed.messages import Sender, enlist
from perfnb.distributed.sharding import Sharing
from perfnb.distributed.termination import Termination
from perfnb.distributed.waits import Waits
from perfnb.memory.streams import checked_device
from perfnb.recording.recorder import Listener, Recorder
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.training.job import Job, job_from

_PATIENCE = {"finished": 30.0, "interrupted": 3.0, "failed": 1.0}
"""Seconds that rank 0 waits for the others to end, by how it has ended itself."""

_MEETING_SECONDS = 30

_begun: Counter[str] = Counter()


class Launch:
    """Ranks are paired by how many runs of a `kind` each has begun."""

    def __init__(self, kind: str) -> None:
        _begun[kind] += 1
        shared, self.rank, self.size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store: Any = dist.PrefixStore(f"perfnb/{attempt}/{kind}/{_begun[kind]}", shared)
        self._posted = 0
        self._taken = [0] * self.size

    @contextmanager
    def job(self, keywords: dict[str, Any], record: Record) -> Iterator[Job]:
        """This rank's part of the job that `train`'s keywords describe."""
        model, device = keywords["model"], keywords["device"]
        if isinstance(model, DistributedDataParallel):
            model = model.module
        if str(device) == "cuda" or (str(device) == "auto" and torch.cuda.is_available()):
            device = f"cuda:{os.environ['LOCAL_RANK']}"  # each rank on a machine has its own
        device = checked_device(device)
        with self._group(backend_for(device.type)) as group:
            ranks = Ranks(group, record)
            sharing = Sharing(ranks, is_copy=False)
            job = job_from(keywords | {"model": model, "device": device}, sharing)
            sharing.join(job, record)
            yield job
            sharing.leave()

    def _meet(self) -> None:
        """A rank may be long in coming, but the wait for it should not be a silent one."""
        self._store.set(f"here/{self.rank}", "")
        deadline = time.monotonic() + _MEETING_SECONDS
        for rank in range(self.size):
            while not self._store.check([f"here/{rank}"]):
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
            meeting = dist.PrefixStore("group", self._store)
            dist.init_process_group(backend, store=meeting, rank=self.rank, world_size=self.size)
        try:
            yield group
        finally:
            dist.destroy_process_group(group)
            sys.excepthook = hook  # each start wraps it, and adds a prefix to every line

    @contextmanager
    def recording(
        self, recorder: Recorder, listeners: Callable[[], list[Listener]]
    ) -> Iterator[Record]:
        """Run the recorder. Rank 0 gets the whole run, and any other rank its own part."""
        record = recorder.record
        record.id = self._store.compare_set("id", "", record.id).decode()
        shown = record
        if self.rank == 0:
            self._store.set("open", "")
            shown = Record(record.name, record.id, record.started, kind=record.kind)
            enlist(record)
            gathering = Gathering(shown, self.size, listeners(), lead=record)
            gathering.update()
            recorder.listen(_Lead(gathering, self))
        else:
            recorder.listen(_Follower(record, self))
        with ExitStack() as stack:
            termination = stack.enter_context(Termination())
            stack.enter_context(recorder.running())
            stack.callback(termination.disarm)
            yield shown

    def timing_waits(self, recorder: Recorder) -> AbstractContextManager[None]:
        return Waits(recorder).timed()

    def post(self, message: bytes) -> None:
        with suppress(dist.DistError):  # the store's host is gone; training need not be
            self._store.set(f"{self.rank}/{self._posted}", message)
        self._posted += 1

    def mail(self) -> Iterator[tuple[int, bytes]]:
        with suppress(dist.DistError):
            for rank in range(1, self.size):
                while self._store.check([key := f"{rank}/{self._taken[rank]}"]):
                    yield rank, self._store.get(key)
                    self._taken[rank] += 1
                    self._store.delete_key(key)

    def is_open(self) -> bool:
        """Whether rank 0 is recording this run."""
        with suppress(dist.DistError):
            return bool(self._store.check(["open"]))
        return False

    def shut(self) -> None:
        with suppress(dist.DistError):
            self._store.delete_key("open")


class _Follower(Sender):
    def __init__(self, record: Record, launch: Launch) -> None:
        super().__init__(record, launch.post)
        self._launch = launch

    def close(self, record: Record) -> None:
        is_heard = self._launch.is_open()
        self.update(record)
        if not is_heard and record.status == "finished":  # rank 0 is not being profiled
            record.id = secrets.token_hex(4)
            StoreWriter(store.home()).close(record)


class _Lead:
    """Rank 0's listener."""

    interval = 0.5

    def __init__(self, gathering: Gathering, launch: Launch) -> None:
        self._gathering, self._launch = gathering, launch

    def update(self, record: Record) -> None:
        self._gathering.take(self._launch.mail())
        self._gathering.update()

    def close(self, record: Record) -> None:
        gathering, deadline = self._gathering, time.monotonic() + _PATIENCE[record.status]
        try:
            gathering.take(self._launch.mail())
            while gathering.unfinished() and time.monotonic() < deadline:
                time.sleep(0.02)
                gathering.take(self._launch.mail())
            self._launch.shut()
            gathering.take(self._launch.mail())
        finally:
            gathering.close(*_outcome(gathering))


def _outcome(gathering: Gathering) -> tuple[str, str | None]:
    """The status and the error of the whole run: of the rank that was the cause, if one was."""
    ranks = gathering.whole.ranks
    failed = [(rank, own.error or "") for rank, own in enumerate(ranks) if own.status == "failed"]
    causes = [(rank, error) for rank, error in failed if not _is_consequence(error)]
    if causes:
        return "failed", f"Rank {causes[0][0]}: {causes[0][1]}"
    if any(own.status == "interrupted" for own in ranks):
        return "interrupted", None
    if failed and (silent := gathering.unfinished()):
        return "failed", f"Rank {silent[0]} died without a word; torchrun's output says how."
    return ("failed", failed[0][1].partition(": ")[2]) if failed else ("finished", None)


def _is_consequence(error: str) -> bool:
    kind, _, message = error.partition(": ")
    return kind.endswith(RankLost.__name__) or "gloo/transport" in message
