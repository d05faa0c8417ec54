import gc
import sys
import weakref
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import DataLoader

from perfnb.loops.observation import Observation
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record
from tests.support.jobs import FakeClock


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


def test_each_object_is_reported_once_under_the_users_frames_and_off_the_steps_clock():
    clock, names = FakeClock(), []

    def on_found(found):
        frame = sys._getframe()
        while frame.f_code is not train.__code__:
            frame = frame.f_back
        names.extend(name for name, value in frame.f_locals.items() if value is found)
        clock.advance(1)

    first, later, teacher = make_job(), make_job(), nn.Linear(2, 2)
    recorder = Recorder(Record("test"), clock)
    with observed(recorder, clock=clock, on_found=on_found) as job:
        for objects in first, later, first:
            train(*objects)
            with torch.no_grad():
                teacher(torch.ones(2))
    assert names == ["loader", "model", "optimizer"] * 2
    assert list(zip(job.models, job.optimizers, job.loaders, strict=True)) == [first, later]
    assert recorder.record.seconds["perfnb"] == recorder.record.wall == 6


def test_a_loader_is_reported_before_its_iterator_is_made():
    loader, sizes = DataLoader(torch.ones(6, 2), 2), []

    def on_found(found):
        found.batch_sampler.sampler = range(3)

    with observed(Recorder(Record("test")), on_found=on_found):
        sizes = [len(batch) for batch in loader]
    assert sizes == [2, 1]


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
