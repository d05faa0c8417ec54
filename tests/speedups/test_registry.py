"""What must hold for every registered speed-up."""

import gc
import inspect
import time
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, TensorDataset, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

import perfnb
from perfnb.memory import heap
from perfnb.options import OFF
from perfnb.records.diagnosis import Finding
from perfnb.speedups import registry
from perfnb.speedups.base import Effect, Profile
from perfnb.speedups.gpu import NEEDS_CUDA
from perfnb.speedups.registry import SPEEDUPS
from perfnb.speedups.target import Target, variable_of
from tests.support import fake_gpu, jobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def process_settings(monkeypatch):
    threads, compile = torch.get_num_threads(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model, backend="eager"))
    for module in ("workers", "threads"):
        monkeypatch.setattr(f"perfnb.speedups.{module}.physical_cores", lambda: 4)
    fake_gpu.pretend(monkeypatch)
    yield
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_num_threads(threads)
    gc.unfreeze()


def job(workers=0):
    """One that has trained for an epoch, so that its optimizer has state."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5)
    )
    data = TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 5)
    batches = DataLoader(data, 4, shuffle=True, num_workers=workers)
    adam = torch.optim.Adam(net.parameters(), 1e-3, eps=1e-4)
    jobs.by_hand(net, batches, adam)
    return {"net": net, "adam": adam, "batches": batches}


def target_of(names):
    variables = {"model": ["net"], "optimizer": ["adam"], "loader": ["batches"]}
    return Target([names["net"]], [names["adam"]], [names["batches"]], variables=variables)


def a_value(name, target):
    findings = [Finding("gc", "", 0.5, "", "", speedups={"freeze_gc": True})]
    profile = Profile(0.001, {"data": 0.4, "optimizer": 0.2}, findings=findings)
    values = SPEEDUPS[name].candidates(target, profile)
    if values == NEEDS_CUDA:
        [value] = SPEEDUPS[name].candidates(replace(target, device=fake_gpu.CUDA), profile)
        assert value is True
        return value
    if isinstance(values, str):
        pytest.skip(values)
    return values[0]


def state(target):
    (model,), (optimizer,), (loader,) = target.models, target.optimizers, target.loaders
    tensors = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    return (
        [(t.stride(), t.device) for t in tensors],
        [p.data_ptr() for p in model.parameters()],
        optimizer.state_dict()["param_groups"],
        dict(vars(loader)),
        (len(optimizers._global_optimizer_pre_hooks), len(optimizers._global_optimizer_post_hooks)),
        (torch.get_num_threads(), gc.get_freeze_count() > 1000, _MapDatasetFetcher.fetch),
        (
            heap._current,
            target.model_adapter,
            target.loader_adapters,
            target.autocast,
            target.prefetch,
        ),
        (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32),
        (target.pinned, list(target.watchers)),
    )


def test_every_speedup_has_a_keyword_in_train_and_tune():
    assert list(SPEEDUPS) == list(OFF)
    for function in (perfnb.train, perfnb.tune):
        assert SPEEDUPS.keys() <= inspect.signature(function).parameters.keys()
        assert all(f"    {name}: " in function.__doc__ for name in SPEEDUPS)


@pytest.mark.parametrize(
    ("name", "value"),
    [*((name, None) for name in SPEEDUPS), ("precision", "float16"), ("compile", "cuda-graphs")],
)
def test_it_applies_is_undone_and_its_code_runs_twice(name, value):
    workers = int(name == "persistent_workers")
    names, stock = job(workers), job(workers)
    target = target_of(names)
    chosen, before = {name: value or a_value(name, target)}, state(target)
    with pytest.raises(ZeroDivisionError), registry.applied(target, chosen):
        assert state(target) != before
        raise ZeroDivisionError
    assert state(target) == before

    code = registry.code(target, chosen)
    exec(code, names)
    exec(code, names)
    for side in (names, stock):
        torch.manual_seed(1)
        jobs.by_hand(side["net"], side["batches"], side["adam"])
    if "retained_heap" in names:
        names["retained_heap"].close()
    is_exact = SPEEDUPS[name].effect in (Effect.EXACT, Effect.LOADING)
    close = {"rtol": 0, "atol": 0} if is_exact else {"rtol": 1e-3, "atol": 1e-4}
    jobs.assert_same_weights(names["net"], stock["net"], **close)


def test_the_code_of_several_runs_twice_together():
    names, stock = job(), job()
    target = target_of(names)
    skipped = ("persistent_workers", "compile", "cache")
    chosen = {name: a_value(name, target) for name in SPEEDUPS if name not in skipped}
    for _ in range(2):
        exec(registry.code(target, chosen), names)
    for side in (names, stock):
        torch.manual_seed(1)
        jobs.by_hand(side["net"], side["batches"], side["adam"], epochs=2)
    assert not names["net"][0].weight.is_contiguous()
    jobs.assert_same_weights(names["net"], stock["net"], rtol=1e-3, atol=1e-4)


def worker_count(_):
    return get_worker_info().num_workers


def test_the_code_replaces_persistent_workers():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, collate_fn=worker_count)
    assert set(loader) == {1}
    exec(registry.code(Target(), {"workers": 2}), {"loader": loader})
    assert set(loader) == {2}


def test_a_findings_fix_has_the_loops_own_names_and_runs_twice():
    class Slow(TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.002)
            return super().__getitem__(index)

    net, held_out = jobs.classifier(), jobs.loader()
    train_dl = DataLoader(Slow(*jobs.dataset().tensors), 8)
    with perfnb.profile(display=False) as run:
        next(iter(held_out))
        jobs.by_hand(net, train_dl, torch.optim.SGD(net.parameters(), 0.1), epochs=2)
    [fix] = [finding.fix for finding in run.findings if finding.kind == "input"]
    names = {"train_dl": train_dl}
    exec(fix + "\n" + fix, names)
    assert "train_dl" in fix and len(list(names["train_dl"])) == len(train_dl)
    [fix] = [f.fix for f in jobs.train(net, train_dl, epochs=2).findings if f.kind == "input"]
    assert "perfnb.train(net, train_dl, epochs=2, device='cpu', prefetch=2)" in fix


def test_a_variable_is_found_in_a_calling_function():
    generator = object()
    assert variable_of(generator) == "generator" and variable_of(object()) is None
