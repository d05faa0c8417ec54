"""The code that runs in the cluster: Ray Train, with the ordinary training loop in each worker."""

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
from perfnb.distributed.sharding import Sharding
from perfnb.memory.streams import checked_device
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record
from perfnb.training import session


@dataclass(frozen=True)
class RunSpec:
    record: Record
    packed_job: Any
    mailbox: Any
    driver_node: str
    ranks: int
    cpus_per_rank: int
    decoders_per_rank: int
    device: str

    @property
    def resources(self) -> dict[str, int]:
        """Each rank's resources. The memory request identifies this run's placement group."""
        mark = 2**20 + int(self.record.id, 16) % 2**24
        gpu = {"GPU": 1} if self.device == "cuda" else {}
        return {"CPU": self.cpus_per_rank, "memory": mark, **gpu}


class Supervisor:
    """Runs Ray Train in an actor, where it cannot take over Ctrl-C and is easy to kill."""

    def fit(self, spec: RunSpec) -> tuple[list[int], str] | None:
        """Train. On failure, return the ranks that were lost and Ray's message."""
        from ray import train
        from ray.train.torch import TorchConfig, TorchTrainer

        with tempfile.TemporaryDirectory() as folder:  # no checkpoints, so no worker needs it
            trainer = TorchTrainer(
                lambda: _work(spec),
                torch_config=TorchConfig(backend_for(spec.device)),
                scaling_config=train.ScalingConfig(
                    num_workers=spec.ranks,
                    use_gpu=spec.device == "cuda",
                    resources_per_worker={**spec.resources},
                ),
                run_config=train.RunConfig(f"perfnb-{spec.record.id}", folder),
            )
            try:
                trainer.fit()
            except train.TrainingFailedError as error:
                failures = getattr(error, "worker_failures", {})
                return sorted(failures), str(next(iter(failures.values()), error))
        return None


def _work(spec: RunSpec) -> None:
    record = spec.record
    ranks = Ranks(None)
    stop = False

    def post(kind: str, content: bytes) -> None:
        nonlocal stop
        stop = ray.get(spec.mailbox.post.remote(kind, ranks.rank, content))
        # In training, ranks stop at a step that they agree on. Validation has no such step.
        if stop and record.activity == "Validating":
            raise KeyboardInterrupt

    ranks.should_stop = lambda: stop
    try:
        _train(spec, ranks, post)
    except (KeyboardInterrupt, RankLost):
        pass  # the driver knows; raising would have Ray name this rank as a cause
    except Exception as error:  # noqa: BLE001 - the driver raises it
        post("error", serialization.pack_error(error, ranks.rank))
    finally:
        torch.distributed.destroy_process_group()  # so that no rank goes on waiting for this one


def _train(spec: RunSpec, ranks: Ranks, post: Any) -> None:
    record = spec.record
    late = record.seconds["setup"] = ray.get(spec.mailbox.elapsed.remote())
    recorder = Recorder(record)
    job = serialization.unpack_job(ray.get(spec.packed_job))
    job.move_to(checked_device(torch.device(spec.device)))  # Ray has selected this rank's GPU

    def feed(images: Images) -> RayBatches:  # training keeps the free CPUs
        decoders = spec.decoders_per_rank if images.reports else 0
        return RayBatches(images, spec.driver_node, decoders)

    sharding = Sharding(ranks, same_data=True, feed=feed)
    job.inputs, _ = sharding(job.inputs)
    sharding.join(job, recorder)
    session.describe(job, recorder)
    recorder.listen(Sender(record, partial(post, "record")))

    def conclude() -> None:
        record.spans = [(who, what, start + late, took) for who, what, start, took in record.spans]
        if ranks.rank == 0:  # the last record message tells the driver that all has arrived
            post("result", serialization.pack_result(job))

    with recorder.running():
        try:
            for source in job.inputs.train, job.inputs.val:
                if isinstance(source, RayBatches):  # keep start-up out of the first data wait
                    recorder.announce("Starting Ray Data")
                    source.start()
            session.run(job, recorder, diagnose=True)
        finally:
            recorder.conclusions.append(conclude)
