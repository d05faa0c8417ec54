"""Serializes a job for Ray's workers, and their trained state and errors for the driver."""

from __future__ import annotations

import io
import pickle
import sys
import traceback
from contextlib import ExitStack
from typing import Any

import torch
from ray import cloudpickle
from torch import nn

from perfnb.data.randomness import random_state, set_random_state
from perfnb.errors import PerfnbError
from perfnb.probes.frames import origin
from perfnb.records.diagnosis import USER
from perfnb.training.job import Job


def _dumps(value: Any) -> bytes:
    """Pickle `value` with the user's modules by value, since workers may not have their files."""
    with ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            is_own = isinstance(file, str) and file.endswith(".py") and origin(file) == USER
            if is_own and module.__name__ == name and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(value))


def pack_job(job: Job) -> bytes:
    # An optimizer pickles without its hooks and a subclass's attributes. `step` is a scheduler's
    # wrapper, which only counts calls.
    rest = {name: value for name, value in vars(job.optimizer).items() if name != "step"}
    try:
        return _dumps((job, rest, random_state()))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise PerfnbError(
            f"The job cannot be sent to Ray's workers ({error}); give the data as a Dataset or a "
            "path, and keep open files and locks out of the model, the loss and the step."
        ) from None


def unpack_job(packed: bytes) -> Job:
    job: Job
    job, rest, state = pickle.loads(packed)
    vars(job.optimizer).update(rest)
    set_random_state(state)
    return job


def _stateful(job: Job) -> list[Any]:
    parts = job.model, job.objective.loss, job.optimizer, job.schedule.scheduler
    return [p for p in parts if isinstance(p, nn.Module) or hasattr(p, "load_state_dict")]


def pack_result(job: Job) -> bytes:
    buffer = io.BytesIO()
    states = [part.state_dict() for part in _stateful(job)]
    torch.save((states, random_state()), buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def unpack_result(packed: bytes, job: Job) -> None:
    """Load the trained state into the user's own model, loss, optimizer and scheduler."""
    states, state = torch.load(io.BytesIO(packed), "cpu", weights_only=False)
    for part, saved in zip(_stateful(job), states, strict=True):
        part.load_state_dict(saved)
    set_random_state(state)


def pack_error(error: BaseException, rank: int) -> bytes:
    lines = "".join(traceback.format_exception(error))
    note = f"It was raised on rank {rank}:\n{lines}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except (pickle.PicklingError, TypeError, AttributeError):  # it takes unusual arguments
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return bytes(cloudpickle.dumps(copy))
