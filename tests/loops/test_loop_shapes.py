"""`faster` and `autotune` train as stock PyTorch does, in loops of many shapes."""

import functools
import random

import pytest
import torch

import perfnb
from perfnb.fusion import rules
from perfnb.loops.interception import Interceptor
from tests.support import jobs
from tests.support.own_loops import LOOPS, gan

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 24
each_loop = pytest.mark.parametrize("loop", LOOPS)


@pytest.fixture(autouse=True)
def small_jobs_count(monkeypatch):
    monkeypatch.setattr(rules, "for_layout", lambda *_: rules.FORCED)
    monkeypatch.setattr("perfnb.tuning.in_loop._BLOCK_SECONDS", 1e-9)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # threads only slow operators of this size down
    yield
    torch.set_num_threads(threads)


def seeded(loop):
    torch.manual_seed(0)
    random.seed(0)
    return *loop(STEPS), (torch.get_rng_state().tolist(), random.getstate())


stock = functools.cache(seeded)


def assert_close_to_stock(loop, losses, _, draws):
    assert losses == pytest.approx(stock(loop)[0], rel=1e-3, abs=1e-4)
    assert draws == stock(loop)[2]


@each_loop
def test_exact_speedups_give_the_same_bits(loop):
    with perfnb.faster(kernels=False, fused=False, freeze_gc=True):
        losses, model, draws = seeded(loop)
    assert (losses, draws) == stock(loop)[::2]
    jobs.assert_same_weights(model, stock(loop)[1])


@each_loop
@pytest.mark.parametrize("options", [{}, {"channels_last": True, "kernels": False}], ids=str)
def test_the_others_only_round_differently(loop, options):
    with perfnb.faster(**options):
        found = seeded(loop)
    assert_close_to_stock(loop, *found)
    assert found[0] != stock(loop)[0] or loop.__name__ in ("sparse_and_tied", "compiled")


def test_the_numba_kernels_in_a_gradient_penalty():
    with perfnb.faster(kernels=True):
        found = seeded(gan)
    assert_close_to_stock(gan, *found)


@each_loop
def test_switching_in_mid_run(loop, monkeypatch):
    """Every trial has the kernels and the fused optimizer on, whatever the search wanted."""
    switch, trials = Interceptor.switch, []

    def to_all(interceptor, chosen):
        trials.append(chosen)
        switch(interceptor, chosen and {"kernels": "auto", "fused": True, **chosen})

    monkeypatch.setattr(Interceptor, "switch", to_all)
    with perfnb.autotune(budget=1000, display=False):
        found = seeded(loop)
    assert_close_to_stock(loop, *found)
    assert any(trials)
