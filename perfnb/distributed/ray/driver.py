"""Starts a job on Ray's workers and follows it, while this process shows and stores the run."""

from __future__ import annotations

import copy
import math
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from perfnb.data.images.loader import Images
from perfnb.distributed.collectives import RankLost
from perfnb.distributed.collector import Collector
from perfnb.distributed.ray import serialization
from perfnb.distributed.ray.actors import Mailbox
from perfnb.distributed.ray.cluster import actor_on
from perfnb.distributed.ray.workers import RunSpec, Supervisor
from perfnb.errors import PerfnbError
from perfnb.recording.interrupts import interrupts_deferred
from perfnb.recording.recorder import Listener
from perfnb.records.record import Record
from perfnb.training.job import Job

_POLL_SECONDS = 0.2
_STOP_SECONDS = 10.0
"""How long ranks get to end their step and send their weights, after an interrupt."""
_LAST_MESSAGE_SECONDS, _TIDYING_SECONDS = 1.0, 5.0


class Driver:
    def __init__(self, job: Job, record: Record, ranks: int, device: str) -> None:
        total, free = ray.cluster_resources(), ray.available_resources()
        if device == "auto":
            device = "cuda" if total.get("GPU", 0) >= ranks else "cpu"
        job.config["device"], cpus = device, job.options.threads or 1
        needs = {"CPU": ranks * cpus, "GPU": ranks * (device == "cuda")}
        for kind, needed in needs.items():
            if needed > total.get(kind, 0):
                raise PerfnbError(
                    f"{ranks} workers need {needed} {kind}s, and the cluster has "
                    f"{total.get(kind, 0):g}; ask for fewer workers or threads, or add nodes."
                )
        decoders = max(0, int(free.get("CPU", 0)) - needs["CPU"]) // ranks
        if isinstance(job.inputs.train, Images):
            how = f"{decoders} free CPU{'s' * (decoders > 1)} a rank" if decoders else "no free CPU"
            record.notes["ray"] = (
                f"Ray Data reads the images on this machine, and has {how} to decode them on."
            )
        packed, own = ray.put(serialization.pack_job(job)), copy.deepcopy(record)
        self._node = ray.get_runtime_context().get_node_id()
        self._mailbox = actor_on(self._node, Mailbox, record.started.timestamp())
        self._spec = RunSpec(own, packed, self._mailbox, self._node, ranks, cpus, decoders, device)
        self.job, self._record = job, record
        self._error: BaseException | None = None
        is_busy = any(needed > free.get(kind, 0) for kind, needed in needs.items())
        record.activity = "Waiting for room on the cluster" if is_busy else "Starting the workers"

    def run(self, listeners: list[Listener]) -> None:
        """Fills the record, and gives the job's model and optimizer their trained state."""
        collector = Collector(self._record, self._spec.ranks, listeners)
        status, error = "failed", None

        def all_ended() -> bool:
            return not collector.unfinished()

        with ExitStack() as stack:
            supervisor = actor_on(self._node, Supervisor)
            fitting = supervisor.fit.remote(self._spec)
            stack.callback(self._free, supervisor, fitting)
            stack.callback(lambda: collector.close(status, error))
            try:
                self._follow(collector, fitting)
                status = "finished"
            except KeyboardInterrupt:
                status = "interrupted"
                self._mailbox.stop.remote()
                self._poll(collector, all_ended, _STOP_SECONDS)
                raise
            except ray.exceptions.RayError as failure:
                if failure is self._error:
                    error = _first_line(failure)
                    raise
                error = f"The Ray cluster has failed ({_first_line(failure):.200}); see its logs."
                raise RankLost(error) from None
            except Exception as failure:
                error = str(failure) if isinstance(failure, RankLost) else _first_line(failure)
                self._poll(collector, all_ended, _LAST_MESSAGE_SECONDS)
                raise

    def _follow(self, collector: Collector, fitting: Any) -> None:
        def is_finished() -> bool:
            return all(own.status == "finished" for own in self._record.ranks)

        def is_over() -> bool:
            return (
                is_finished() or self._error is not None or bool(ray.wait([fitting], timeout=0)[0])
            )

        self._poll(collector, is_over)
        self._take(collector)  # what was posted just before the end
        if self._error is not None:
            raise self._error
        if not is_finished():
            lost, reason = ray.get(fitting) or ([], "the ranks lost touch")
            who = f"The worker of rank {lost[0]} died" if lost else "The Ray run broke off"
            reason = reason.strip().partition("\n")[0].rstrip(".")
            raise RankLost(
                f"{who} ({reason:.200}); `perfnb show {self._record.id}` has the run so far, and "
                "Ray's logs say more."
            )

    def _poll(
        self, collector: Collector, is_over: Callable[[], bool], seconds: float = math.inf
    ) -> None:
        record, deadline = self._record, time.monotonic() + seconds
        while not is_over() and time.monotonic() < deadline:
            if not record.ranks[0].environment:
                record.seconds["setup"] = time.time() - record.started.timestamp()
            collector.update()
            time.sleep(_POLL_SECONDS)
            self._take(collector)

    def _take(self, collector: Collector) -> None:
        with interrupts_deferred():  # an interrupt here would lose the messages taken
            for kind, rank, content in ray.get(self._mailbox.take.remote()):
                if kind == "record":
                    collector.take([(rank, content)])
                elif kind == "result":
                    serialization.unpack_result(content, self.job)
                elif self._error is None:
                    self._error = pickle.loads(content)

    def _free(self, supervisor: Any, fitting: Any) -> None:
        """Kill the actors and remove their placement group, which would otherwise keep its CPUs."""
        with interrupts_deferred():
            have_ended = all(own.status != "absent" for own in self._record.ranks)
            is_tidy = ray.wait([fitting], timeout=_TIDYING_SECONDS * have_ended)[0]
            for actor in (supervisor, self._mailbox):
                ray.kill(actor)
            if not is_tidy:
                time.sleep(1)  # let Ray Train's controller die, or it would request a new group
            for key, group in placement_group_table().items():
                marks = [bundle.get("memory") for bundle in group["bundles"].values()]
                if marks == [self._spec.resources["memory"]] * self._spec.ranks:
                    remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def _first_line(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip().partition("\n")[0]
