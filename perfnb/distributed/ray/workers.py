"""What runs in the cluster: Ray Train, and in each of its workers the same loop as anywhere."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import torch

from perfnb.data.images.loader import Images
from perfnb.distributed.collectives import RankLost, Ranks, backend_for
from perfnb.distributed.messages import Sender
from perfnb.distributed.ray import serialization
from perfnb.distributed.ray.data import RayBatches
from perfnb.distributed.sharding import Sharing
from perfnb.memory.streams import checked_device
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record
from perfnb.training import session


@dataclass(frozen=True)
class Order:
    record: Record
    """As it is before the first step."""
    job: Any
    """A reference to its parcel in the object store."""
    mailbox: Any
    node: str
    """The driver's, which has the files."""
    ranks: int
    cpus: int
    """Of each rank."""
    decoders: int
    """For each rank."""
    device: str

    @property
    def resources(self) -> dict[str, int]:
        """Of each rank. The few bytes of memory mark the placement group as this run's."""
        mark = 2**20 + int(self.record.id, 16) % 2**24
        return {"CPU": self.cpus, "memory": mark} | ({"GPU": 1} if self.device == "cuda" else {})


class Supervisor:
    """An actor that owns the training's other actors, so that killing it frees them all. Called on
    the driver, `fit` would take over Ctrl-C and end the process."""

    def fit(self, order: Order) -> tuple[list[int], str] | None:
        """If it fails, the ranks that were lost and what Ray says."""
        from ray import train
        from ray.train.torch import TorchConfig, TorchTrainer

        on_gpu = order.device == "cuda"
        with tempfile.TemporaryDirectory() as folder:  # no checkpoints, so no worker needs it
            trainer = TorchTrainer(
                lambda: _work(order),
                torch_config=TorchConfig(backend_for(order.device)),
                scaling_config=train.ScalingConfig(
                    num_workers=order.ranks,
                    use_gpu=on_gpu,
                    resources_per_worker={**order.resources},
                ),
                run_config=train.RunConfig(f"perfnb-{order.record.id}", folder),
            )
            try:
                trainer.fit()
            except train.TrainingFailedError as error:
                failures = getattr(error, "worker_failures", {})
                return sorted(failures), str(next(iter(failures.values()), error))
        return None


def _work(order: Order) -> None:
    record = order.record
    ranks = Ranks(None, record)
    stop = False

    def post(kind: str, content: bytes) -> None:
        nonlocal stop
        stop = ray.get(order.mailbox.post.remote(kind, ranks.rank, content))
        # In training, ranks stop at a step that they agree on. Validation has no such step.
        if stop and record.activity == "Validating":
            raise KeyboardInterrupt

    ranks.should_stop = lambda: stop
    try:
        _train(order, ranks, post)
    except (KeyboardInterrupt, RankLost):
        pass  # the driver knows; raising would have Ray name this rank as a cause
    except Exception as error:  # noqa: BLE001 - the driver raises it
        post("error", serialization.pack_error(error, ranks.rank))
    finally:
        torch.distributed.destroy_process_group()  # so that no rank goes on waiting for this one


def _train(order: Order, ranks: Ranks, post: Any) -> None:
    record = order.record
    late = record.seconds["setup"] = ray.get(order.mailbox.elapsed.remote())
    recorder = Recorder(record)
    job = serialization.unpack_job(ray.get(order.job))
    job.move_to(checked_device(torch.device(order.device)))  # Ray has selected this rank's GPU

    def feed(images: Images) -> RayBatches:  # the free CPUs are training's for good
        return RayBatches(images, order.node, order.decoders if images.reports else 0)

    sharing = Sharing(ranks, is_copy=True, feed=feed)
    job.inputs, _ = sharing(job.inputs)
    sharing.join(job, record)
    session.describe(job, recorder)
    recorder.listen(Sender(record, partial(post, "record")))

    def conclude() -> None:
        record.spans = [(who, what, start + late, took) for who, what, start, took in record.spans]
        if ranks.rank == 0:  # before its last message, which tells the driver that all is in
            post("result", serialization.pack_result(job))

    with recorder.running():
        try:
            for source in job.inputs.train, job.inputs.val:
                if isinstance(source, RayBatches):  # seconds that are no step's wait for data
                    recorder.announce("Starting Ray Data")
                    source.start()
            session.run(job, recorder, diagnose=True)
        finally:
            recorder.conclusions.append(conclude)
