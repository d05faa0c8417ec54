"""`train` on Apple's MPS, which is faked here by moves that leave tensors on the CPU."""

import pytest
import torch
from torch import Tensor

from perfnb import PerfnbError
from perfnb.options import Options
from perfnb.recording.metric_log import Meters
from perfnb.training.job import device_for, make_job
from tests.support import jobs

MPS = torch.device("mps", 0)


def test_the_model_and_every_batch_are_sent_there(monkeypatch):
    moved, to = [], Tensor.to

    def fake_to(tensor, *args, **options):
        if args[:1] != (MPS,):
            return to(tensor, *args, **options)
        moved.append(tuple(tensor.shape))
        return tensor

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(Tensor, "to", fake_to)
    run = jobs.train(jobs.classifier(), jobs.loader(10, 5), device="mps")
    assert (run.status, run.config["device"], run.environment["device"]) == (
        "finished",
        "mps:0",
        "mps",
    )
    assert (16, 8) in moved and moved[-4:] == [(5, 8), (5,)] * 2
    model = jobs.classifier()
    monkeypatch.setattr(torch.nn.Parameter, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.nn.Parameter, "device", MPS, raising=False)
    assert device_for(model, "auto") == MPS
    assert not make_job(Options(model, jobs.loader())).options.fused


def test_sums_avoid_float64(monkeypatch):
    monkeypatch.setattr(Tensor, "is_mps", True)
    (meters := Meters()).add("loss", torch.ones(()), 2)
    assert meters._window["loss"][0].dtype == torch.float32


def test_it_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(PerfnbError, match="no Apple GPU"):
        jobs.train(jobs.classifier(), jobs.loader(), device="mps")
