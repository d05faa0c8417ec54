"""What the probes gather. Sleeps give times a floor, which a busy machine cannot break."""

import collections
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfnb
from perfnb.probes import frames
from perfnb.probes.memory_growth import MemoryGrowth
from perfnb.recording.cores import available_cores
from tests.support import jobs


class SlowBackward(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            time.sleep(0.02)
            return gradient

    def forward(self, x):
        return self.Function.apply(x)


class SlowForward(nn.Module):
    def forward(self, x):
        time.sleep(0.02)
        return x


def slow_model():
    block = nn.Sequential(nn.ReLU(inplace=True), SlowBackward(), SlowForward())
    return nn.Sequential(collections.OrderedDict(a=nn.Linear(8, 8), block=block, b=nn.Linear(8, 7)))


@pytest.mark.parametrize("door", ["profile", "train"])
def test_time_goes_to_the_module_that_took_it_forward_and_backward(door):
    model = slow_model()
    if door == "train":
        run = jobs.train(model, jobs.loader(), epochs=4, kernels=False)
    else:
        with perfnb.profile(display=False) as run:
            jobs.by_hand(model, jobs.loader(), torch.optim.SGD(model.parameters(), 0.1), 4)
    table = run.modules.set_index("path")
    assert list(table.index[1:]) == ["a", "block", "block.0", "block.1", "block.2", "b"]
    assert (table.own_backward.idxmax(), table.own_forward.idxmax()) == ("block.1", "block.2")
    assert min(table.loc["block", ["forward", "backward"]]) >= 0.02
    assert table.forward.iloc[0] == pytest.approx(table.own_forward.sum())
    assert {f.where for f in run.findings if f.kind == "module"} == {"block.1", "block.2"}


class Deep(nn.Module):
    """Stock layers, so many of one kind that together they could pass for a loop."""

    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(18)]
        self.blocks = nn.ModuleList(nn.Sequential(*layers) for layers in blocks)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


class Checkpointed(Deep):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x.mean((2, 3)))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_layers_that_are_rewritten_or_checkpointed_are_no_loop_of_the_users(checkpointed):
    batches = [(torch.randn(3, 8, 8, 8, requires_grad=checkpointed), torch.arange(3))] * 9
    run = jobs.train(Checkpointed() if checkpointed else Deep(), batches, kernels=not checkpointed)
    assert "blocks.0.1" not in set(run.modules.path) or checkpointed
    assert "module" not in {finding.kind for finding in run.findings}


def growth_of(change, **variables):
    growth = MemoryGrowth()
    for step in range(40):
        change(variables, step)
        if step in (3, 6, 9, 14, 22, 35):
            growth.look(step, variables)
    return {entry["name"]: (entry["bytes"], entry["nodes"]) for entry in growth.facts()}


def test_growth_is_in_bytes_a_step_under_the_variables_name():
    class Log:
        def __init__(self):
            self.history = {"outputs": []}

    def keep(variables, _):
        variables["log"].history["outputs"].append(torch.zeros(1000)[:10])  # which holds it all

    assert growth_of(keep, log=Log()) == {"log.history['outputs']": (4000, 0)}


def test_rows_of_a_batch_and_a_joined_tensor_grow_by_the_batch():
    def keep(variables, _):
        variables["rows"].extend(torch.zeros(50, 20))
        variables["joined"] = torch.cat([variables["joined"], torch.zeros(50, 20)])

    assert growth_of(keep, rows=[], joined=torch.zeros(0, 20)) == {
        "rows": (4000, 0),
        "joined": (4000, 0),
    }


def test_a_running_loss_grows_by_its_graph():
    weight = torch.ones(3, requires_grad=True)

    def add(variables, _):
        variables["total"] = variables["total"] + (weight * 2).sum()

    assert growth_of(add, total=0) == {"total": (0, 3)}


def test_what_is_bounded_emptied_or_shared_does_not_grow():
    same = torch.zeros(1000)

    def change(variables, step):
        variables["latest"].append(torch.zeros(1000))
        variables["epoch"] = [*variables["epoch"], torch.zeros(1000)] if step % 10 else []
        variables["again"].append(same)

    found = growth_of(change, latest=collections.deque(maxlen=100), epoch=[], again=[])
    assert not any(nbytes for nbytes, _ in found.values())


def test_looking_at_variables_runs_none_of_the_users_code():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    class Counted(list):
        def __len__(self):
            raise AssertionError("len")

    found = growth_of(lambda v, _: v["items"].append(bytearray(2000)), items=Counted(), t=Touchy())
    assert list(found) == ["items"]


def test_the_users_own_locals_dict_is_left_whole():
    import sys

    rate = 0.1
    config = locals()
    assert frames.locals_of(sys._getframe())["rate"] == config["rate"] == rate


def test_a_users_handler_of_the_signal_is_left_alone_and_samples_still_come():
    calls = []
    before = signal.signal(signal.SIGURG, lambda *_: calls.append(None))
    try:
        with perfnb.profile(display=False) as run:
            time.sleep(0.2)
    finally:
        signal.signal(signal.SIGURG, before)
    assert calls == [] and run.functions.source[0] == "time.sleep(0.2)"


@pytest.mark.parametrize(
    ("line", "files", "most"),
    [
        ("0::/job", {"cpu.max": "100000 100000", "job/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(line, files, most, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    for name, content in {"membership": line, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_cores(tmp_path, tmp_path / "membership") == most
