"""`perfnb.train`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import Dataset

from perfnb.api import screen
from perfnb.api.listeners import listeners, recording, under_torchrun
from perfnb.errors import PerfnbError
from perfnb.memory import heap
from perfnb.recording.recorder import Recorder
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.run import Run
from perfnb.training import session
from perfnb.training.job import job_from

Data = Iterable[Any] | Dataset[Any] | str | os.PathLike[str]

_NOT_OF_THE_JOB = ("sweep", "repeats", "ray", "tensorboard", "name", "display")


def train(
    model: torch.nn.Module | str = "convnet",
    data: Data = "digits",
    *,
    val: Data | bool | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    step: Callable[[Any, Any], torch.Tensor] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    augment: bool = False,
    lr: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    device: str | torch.device = "auto",
    seed: int | None = None,
    prefetch: str | bool | int = "auto",
    cache: bool = True,
    kernels: str | bool = "auto",
    plain: bool = False,
    workers: int | None = None,
    threads: int | None = None,
    channels_last: bool = False,
    fused: bool = False,
    freeze_gc: bool = False,
    compile: bool = False,
    log_every: int = 10,
    scheduler_interval: str = "auto",
    directions: Mapping[str, str] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    repeats: int | None = None,
    ray: str | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    name: str | None = None,
    display: bool = True,
) -> Run | Any:
    """Train `model` in place on `data`, under a live view, and store and return the run.

    Args:
        model: An `nn.Module`, or `"convnet"`, `"mlp"`, `"resnet18"` or `"resnet50"`, which
            is then `run.model`.
        data: An iterable of batches, a `Dataset`, `"digits"`, or a path: a folder of images, of
            shards or of IDX files, or an `.npz` file.
        val: The same, evaluated after each epoch. Files and digits bring their own; False is none.
        loss: `loss(output, target)`, the batch's mean. Cross-entropy by default.
        optimizer: One, a function of the parameters that makes one, `"adam"`, `"adamw"` or `"sgd"`.
        scheduler: One, or a function of the optimizer that makes one.
        step: `step(model, batch) -> loss`, for batches that are neither `(input, target)` nor a
            dict with the `labels` that the model takes.
        epochs: Passes over the data: by default 1, or 10 on the digits, or as `steps` needs.
        steps: Stop after this many optimizer steps.
        batch_size: For a `Dataset`, a path or the digits; 128 by default, and 32 for image files.
        image_size: The square to scale to: by default 32 for the digits, and 224 for image files.
        augment: Train on random crops and flips of a path's images. A flip can change a label.
        lr: The learning rate of an optimizer that is made here; 0.001 by default.
        accumulate: Batches per optimizer step.
        precision: `"float32"`, or `"bfloat16"` under autocast.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        seed: Seeds torch, NumPy and `random` before anything is built.
        prefetch: A depth, to load that many batches ahead on a thread; False; or `"auto"`, which
            uses a thread only where none of your code would run on it.
        cache: Reuse buffers and retain the heap.
        kernels: `"auto"` (on the shapes where they beat torch), True or False.
        plain: Stock PyTorch: no prefetch, cache or kernels.
        workers: Loader processes for a `Dataset` or `DataLoader`, in place of its own number;
            threads for a path of images; with `ray`, the number of ranks.
        threads: Torch's CPU threads during the run.
        channels_last: Keep the convolutions' weights channels-last during the run.
        fused: Step Adam, AdamW or SGD with torch's fused kernel.
        freeze_gc: Keep the garbage collector off the objects that exist before the run.
        compile: Run the model under `torch.compile`, in place of the kernels.
        log_every: Steps between metric points.
        scheduler_interval: `"step"` or `"epoch"`. `"auto"` refuses an ambiguous scheduler.
        directions: `"min"` or `"max"` by name, for metrics given to `perfnb.log`.
        sweep: Values to try, by keyword. Each combination trains copies of the model, in turns
            with the others, and the result is a `Comparison` against the first.
        repeats: Runs of each combination in a sweep; 5 by default.
        ray: The address of a running Ray cluster, or `"auto"`, to train on with `workers` ranks.
        tensorboard: A folder to write TensorBoard logs to as the run goes.
        name: What to call the run; the model's name by default.
        display: Show the dashboard in a notebook, or progress in a terminal.

    The result is a `Run`, but for a sweep. Under torchrun all ranks train together, and rank 0
    gets the whole run.
    An interrupt or an exception is raised again once the run so far is stored.
    """
    keywords = {key: value for key, value in locals().items() if key not in _NOT_OF_THE_JOB}
    store.check_name(name)
    if sweep is not None:
        from perfnb.api.sweep import run_sweep

        if ray is not None or tensorboard is not None:
            raise PerfnbError("A sweep takes neither ray nor tensorboard; leave one side out.")
        return run_sweep(keywords, sweep, repeats, name, display)
    if repeats is not None:
        raise PerfnbError("repeats applies to a sweep; give sweep too, or leave it out.")
    record = Record(name or "")
    if ray is not None:
        from perfnb.distributed.ray.planning import on_ray

        with on_ray(ray, keywords, record) as driver, screen.quiet_interrupt(record):
            driver.run(listeners(display, tensorboard))
        return screen.as_result(Run(record, driver.job.model), shown=display)
    recorder, launch = Recorder(record), under_torchrun("train")
    with launch.job(keywords, record) if launch else nullcontext(job_from(keywords)) as job:
        record.name = name or job.config["model"]
        session.describe(job, recorder)
        with recording(recorder, launch, display, tensorboard) as record:
            session.run(job, recorder, diagnose=True)
    run = Run(record, job.model)
    del job  # with its optimizer's state, whose place in the heap would flatter a later loop
    heap.prepare_baseline()
    return screen.as_result(run, shown=display)
