import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from perfnb import PerfnbError
from tests.support import jobs


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 36, 5))


def images():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(6, 3, 8, 8, generator=generator), torch.arange(6) % 5) for _ in range(3)]


@pytest.mark.parametrize("fails", [False, True])
def test_each_is_on_during_the_run_and_off_after_it(fails):
    model, seen = convnet(), []
    optimizer, weight = torch.optim.Adam(model.parameters(), foreach=True), model[0].weight
    threads, address = torch.get_num_threads(), weight.data_ptr()

    fused = []
    optimizer.register_step_pre_hook(lambda o, *_: fused.append(o.param_groups[0]["fused"]))

    def state():
        frozen = gc.get_freeze_count() > 1000
        return torch.get_num_threads(), weight.is_contiguous(), frozen

    def step(model, batch):
        seen.append(state())
        if fails and len(seen) == 2:
            raise ZeroDivisionError
        return F.cross_entropy(model(batch[0]), batch[1])

    options = {"threads": threads + 1, "channels_last": True, "fused": True, "freeze_gc": True}
    with pytest.raises(ZeroDivisionError) if fails else torch.enable_grad():
        run = jobs.train(model, images(), optimizer=optimizer, step=step, plain=True, **options)
        assert run.environment["threads"] == threads + 1
    assert set(seen) == {(threads + 1, False, True)} and set(fused) == {True}
    assert state() == (threads, True, False) and not optimizer.param_groups[0]["fused"]
    assert optimizer.param_groups[0]["foreach"]
    assert weight.data_ptr() == address and optimizer.state[weight]["exp_avg"].is_contiguous()


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_fused_and_channels_last_carry_on_from_a_used_optimizer_and_hand_it_back(kind):
    ours, theirs = convnet(), convnet()
    more = {"momentum": 0.9} if kind == "SGD" else {}
    mine, stock = (getattr(torch.optim, kind)(m.parameters(), 0.01, **more) for m in (ours, theirs))
    jobs.by_hand(theirs, images(), stock, epochs=3)
    jobs.by_hand(ours, images(), mine)
    jobs.train(ours, images(), optimizer=mine, plain=True, fused=True, channels_last=True)
    jobs.by_hand(ours, images(), mine)
    jobs.assert_same_weights(ours, theirs, rtol=1e-4, atol=1e-5)


def test_workers_change_no_bit_and_leave_the_loader_alone():
    class InWorker(TensorDataset):
        def __getitem__(self, index):
            assert get_worker_info().num_workers == 2
            return super().__getitem__(index)

    ours, loader = jobs.classifier(0.5), DataLoader(InWorker(*jobs.dataset().tensors), 16, True)
    theirs = copy.deepcopy(ours)
    jobs.train(ours, loader, workers=2, epochs=2, seed=1)
    jobs.train(theirs, jobs.loader(shuffle=True), epochs=2, seed=1)
    jobs.assert_same_weights(ours, theirs)
    assert loader.num_workers == 0


def test_compile_wraps_the_model_in_place_of_the_kernels(monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda m: compile(m, backend=lambda g, _: graphs.append(g) or g)
    )
    run = jobs.train(convnet(), images(), compile=True)
    assert graphs and run.config["kernels"] is False


class Stream(IterableDataset):
    def __iter__(self):
        return iter(jobs.dataset())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": Stream(), "workers": 2}, "IterableDataset"),
        ({"data": list(jobs.loader()), "workers": 2}, "not a Dataset or a DataLoader"),
        ({"optimizer": torch.optim.RMSprop, "fused": True}, "RMSprop has no fused form"),
        ({"threads": 0}, "at least 1"),
        ({"compile": True, "kernels": True}, "one or the other"),
    ],
)
def test_what_cannot_be_applied_is_refused(options, message):
    with pytest.raises(PerfnbError, match=message):
        jobs.train(jobs.classifier(), **{"data": jobs.loader(), **options})


def test_state_in_another_layout_is_not_fused():
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters())
    jobs.by_hand(model, images(), optimizer)
    model.to(memory_format=torch.channels_last)
    with pytest.raises(PerfnbError, match="laid out"):
        jobs.train(model, images(), optimizer=optimizer, fused=True)
