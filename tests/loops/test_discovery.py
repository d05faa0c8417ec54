import gc
import weakref
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import DataLoader

from perfnb.loops.observation import Observation
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record


@contextmanager
def observed(recorder, **options):
    observation = Observation(recorder, 10, **options)
    with recorder.running(), observation.attached():
        yield observation.job


def train(model, optimizer, loader):
    for x in loader:
        nn.MSELoss()(model(x), x).backward()
        optimizer.step()


def make_job():
    model = nn.Sequential(nn.Linear(2, 2))
    return model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(torch.ones(6, 2), 2)


def test_each_object_is_found_once_with_its_name():
    first, later, teacher = make_job(), make_job(), nn.Linear(2, 2)
    with observed(Recorder(Record("test"))) as job:
        for objects in first, later, first:
            train(*objects)
            with torch.no_grad():
                teacher(torch.ones(2))
    assert list(zip(job.models, job.optimizers, job.loaders, strict=True)) == [first, later]
    assert all(job.target().names(role) == [role] for role in ("model", "optimizer", "loader"))


def test_no_object_is_kept_alive():
    objects = make_job()
    references = list(map(weakref.ref, objects))
    with observed(Recorder(Record("test"))) as job:
        train(*objects)
    assert len(job.seen) == 3
    del objects
    gc.collect()
    assert not any(reference() for reference in references)
    assert job.models == job.optimizers == job.loaders == [] and not job.seen
