"""Trains on a Ray cluster, while this process shows and stores the run."""

from __future__ import annotations

import copy
import math
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from perfnb.data.images.loader import Images
from perfnb.data.iterables import is_one_shot, length
from perfnb.distributed.collectives import RankLost
from perfnb.distributed.gathering import Gathering
from perfnb.distributed.ray_cluster import check_address, joined, on_node
from perfnb.distributed.ray_mail import Mailbox
from perfnb.errors import PerfnbError, whole_number
from perfnb.profiling.interrupts import interrupts_deferred
from perfnb.profiling.recorder import Listener
from perfnb.records.record import Record
from perfnb.training.inputs import Inputs
from perfnb.training.job import Job, device_for, job_from

DEFAULT_RANKS = 2
_POLL_SECONDS = 0.2
_STOP_SECONDS = 10.0
"""How long ranks get to end their step and send their weights, after an interrupt."""
_LAST_WORDS_SECONDS = 1.0


def train_on_ray(
    address: str, keywords: dict[str, Any], record: Record, listeners: list[Listener]
) -> nn.Module:
    """Fills `record`, and returns the model, which has been given the trained weights."""
    check_address(address)
    size = whole_number(
        "workers", DEFAULT_RANKS if keywords["workers"] is None else keywords["workers"]
    )
    wanted = str(keywords["device"])
    if wanted not in ("auto", "cpu", "cuda"):
        raise PerfnbError(f"device is {wanted!r}; Ray picks the GPUs, so use auto, cpu or cuda.")

    def plan(inputs: Inputs) -> tuple[Inputs, int | None]:
        if any(map(is_one_shot, (inputs.train, inputs.val))):
            raise PerfnbError(
                "A one-shot iterator cannot be sent to Ray; pass a Dataset or a list."
            )
        batches = length(inputs.train)
        return inputs, batches and math.ceil(batches / size)

    with joined(address):
        from perfnb.distributed import parcels

        model = keywords["model"]
        here = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        device = device_for(model, "cpu" if here is None else here.device)
        job = job_from(keywords | {"workers": None, "device": device}, plan)
        record.name = record.name or job.config["model"]
        record.config = job.config = job.config | {"ranks": size, "ray": True}
        record.planned_steps, record.planned_epochs = job.planned_steps, job.epochs
        _Run(job, record, size, wanted, parcels.pack_job(job)).follow(listeners)
    return job.model


class _Run:
    def __init__(self, job: Job, record: Record, size: int, device: str, parcel: bytes) -> None:
        import ray

        from perfnb.distributed.ray_workers import Order

        total, cpus = ray.cluster_resources(), job.settings.threads or 1
        if device == "auto":
            device = "cuda" if total.get("GPU", 0) >= size else "cpu"
        self._needs = {"CPU": size * cpus, "GPU": size * (device == "cuda")}
        for kind, needed in self._needs.items():
            if needed > total.get(kind, 0):
                raise PerfnbError(
                    f"{size} workers need {needed} {kind}s, and the cluster has "
                    f"{total.get(kind, 0):g}; ask for fewer workers or threads, or add nodes."
                )
        self._free = ray.available_resources()
        decoders = max(0, int(self._free.get("CPU", 0)) - size * cpus) // size
        node = ray.get_runtime_context().get_node_id()
        self._actor = lambda kind: ray.remote(kind).options(num_cpus=0, **on_node(node)).remote
        self._mailbox = self._actor(Mailbox)(record.started.timestamp())
        own = copy.deepcopy(record)
        if isinstance(job.inputs.train, Images):
            own.notes["images"] = (
                "Ray Data reads them on the driver's machine, and decodes them "
                + (
                    f"in up to {decoders} tasks a rank."
                    if decoders
                    else "beside the ranks, for want of free CPUs."
                )
            )
        self._order = Order(own, ray.put(parcel), self._mailbox, node, size, cpus, decoders, device)
        self._job, self._record, self._ray = job, record, ray
        self._error: BaseException | None = None

    def follow(self, listeners: list[Listener]) -> None:
        from perfnb.distributed.ray_workers import Supervisor

        record = self._record
        self._gathering = Gathering(record, self._order.ranks, listeners)
        status, error = "failed", None
        with ExitStack() as stack:
            stack.callback(lambda: self._gathering.close(status, error))
            supervisor = self._actor(Supervisor)()
            stack.callback(self._free_workers, supervisor)
            self._fitting = supervisor.fit.remote(self._order)
            try:
                self._until_done()
                status = "finished"
            except KeyboardInterrupt:
                status = "interrupted"
                self._mailbox.stop.remote()
                self._poll(lambda: not self._gathering.unfinished(), _STOP_SECONDS, "Stopping")
                raise
            except Exception as failure:
                error = str(failure) if isinstance(failure, RankLost) else _first_line(failure)
                self._poll(lambda: not self._gathering.unfinished(), _LAST_WORDS_SECONDS)
                raise

    def _until_done(self) -> None:
        ray, ranks = self._ray, self._record.ranks

        def has_ended() -> bool:
            return bool(ray.wait([self._fitting], timeout=0)[0])

        def is_finished() -> bool:
            return all(own.status == "finished" for own in ranks)

        self._poll(lambda: is_finished() or self._error is not None or has_ended())
        if self._error is None and not is_finished():
            self._take()  # what was posted just before the end
        if self._error is not None:
            raise self._error
        if not is_finished():
            lost, reason = ray.get(self._fitting) or ([], "its connection to the others broke")
            who = f"The worker of rank {lost[0]} died" if lost else "The Ray run broke off"
            reason = reason.strip().partition("\n")[0].rstrip(".")
            raise RankLost(
                f"{who} ({reason:.200}); perfnb.load({self._record.id!r}) has the "
                "run so far, and Ray's logs say more."
            )

    def _poll(
        self, is_over: Callable[[], bool], seconds: float = math.inf, activity: str = ""
    ) -> None:
        record, deadline = self._record, time.monotonic() + seconds
        while not is_over() and time.monotonic() < deadline:
            if record.ranks[0].environment:
                record.ranks[0].activity = activity or record.ranks[0].activity
            else:
                record.seconds["setup"] = time.time() - record.started.timestamp()
                is_busy = any(need > self._free.get(kind, 0) for kind, need in self._needs.items())
                record.activity = (
                    "Waiting for the cluster to have room" if is_busy else "Starting the workers"
                )
            self._gathering.update()
            time.sleep(_POLL_SECONDS)
            self._take()

    def _take(self) -> None:
        from perfnb.distributed import parcels

        try:
            with interrupts_deferred():  # mail is handed out once
                for kind, rank, content in self._ray.get(self._mailbox.take.remote()):
                    if kind == "record":
                        self._gathering.take([(rank, content)])
                    elif kind == "result":
                        parcels.unpack_result(content, self._job)
                    elif self._error is None:
                        self._error = pickle.loads(content)
        except self._ray.exceptions.RayError as error:
            raise RankLost(
                f"The Ray cluster has gone ({_first_line(error)}); start it again."
            ) from None

    def _free_workers(self, supervisor: Any) -> None:
        with interrupts_deferred():
            for actor in (supervisor, self._mailbox):
                self._ray.kill(actor)


def _first_line(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()
