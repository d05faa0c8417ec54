import importlib
import pickle
import sys
import threading

import pytest
import torch
from torch import nn

import perfnb
from perfnb.distributed.ray import serialization
from perfnb.options import Options
from perfnb.training.job import make_job
from tests.support import jobs


def job_of(model, **options):
    return make_job(Options(model, **{"data": jobs.dataset(), "device": "cpu", **options}))


def test_the_users_own_module_travels_with_the_job(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text("import torch\nclass Mine(torch.nn.Linear): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    packed = serialization.pack_job(job_of(importlib.import_module("my_nets").Mine(8, 7)))
    del sys.modules["my_nets"]
    (tmp_path / "my_nets.py").unlink()
    arrived = serialization.unpack_job(packed)
    assert type(arrived.model).__name__ == "Mine"
    assert arrived.optimizer.param_groups[0]["params"][0] is arrived.model.weight


def test_an_optimizer_keeps_its_hooks():
    job = job_of(nn.Linear(8, 7))
    job.optimizer.register_step_post_hook(lambda optimizer, *_: setattr(optimizer, "hooked", True))
    optimizer = serialization.unpack_job(serialization.pack_job(job)).optimizer
    optimizer.step()
    assert optimizer.hooked


@pytest.mark.filterwarnings("ignore:Seems like")
def test_weights_optimizer_and_scheduler_come_back_into_the_users_objects():
    job = job_of(nn.Linear(8, 7), scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1))
    away = serialization.unpack_job(serialization.pack_job(job))
    away.model(torch.ones(8)).sum().backward()
    away.optimizer.step()
    away.schedule.after_epoch(0)
    serialization.unpack_result(serialization.pack_result(away), job)
    jobs.assert_same_weights(job.model, away.model)
    assert job.optimizer.state[job.model.bias]["step"] == 1
    assert job.schedule.scheduler.get_last_lr() == [job.optimizer.param_groups[0]["lr"]] == [1e-4]


def test_what_cannot_travel_is_named():
    model = nn.Linear(8, 7)
    model.lock = threading.Lock()
    with pytest.raises(perfnb.PerfnbError, match=r"cannot be sent.*lock"):
        serialization.pack_job(job_of(model))


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize(
    ("error", "kind"), [(KeyError("x"), KeyError), (Picky(1, 2), RuntimeError)]
)
def test_an_error_arrives_with_its_rank(error, kind):
    arrived = pickle.loads(serialization.pack_error(error, 3))
    assert type(arrived) is kind and str(error) in str(arrived)
    assert "rank 3" in arrived.__notes__[0]
