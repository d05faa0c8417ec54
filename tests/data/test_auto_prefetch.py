import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset

import perfnb
from perfnb.data import auto_prefetch
from tests.support import jobs


def decided(timing):
    """The choice, and whether a thread was ever tried, for made-up timings."""
    timings, tried = [], False
    while not (choice := auto_prefetch.decide(timings)).reason:
        tried |= choice.threaded
        timings.append(timing(choice.threaded))
    return choice, tried


@pytest.mark.parametrize(("load", "step"), [(50e-6, 200e-6), (0.001, 0.1)])
def test_cheap_loading_stays_inline_without_a_trial(load, step):
    choice, tried = decided(lambda _: auto_prefetch.Timing(load, step))
    assert not choice.threaded and not tried and "too little" in choice.reason


@pytest.mark.parametrize(
    ("with_thread", "wins", "said"), [(0.011, True, "1.82×"), (0.025, False, "0.80×")]
)
def test_slower_loading_is_settled_by_a_trial(with_thread, wins, said):
    choice, tried = decided(
        lambda threaded: (
            auto_prefetch.Timing(0, with_thread) if threaded else auto_prefetch.Timing(0.01, 0.01)
        )
    )
    assert tried and choice.threaded == wins and said in choice.reason


@pytest.fixture
def eager(monkeypatch):
    """`auto` takes a thread wherever it believes one to be safe, whatever the timings."""
    monkeypatch.setattr(auto_prefetch, "decide", lambda _: auto_prefetch.Choice(True, "it is safe"))


class Entangled(Dataset):
    """From item `late` on, loading and the step share state in each of the given `ways`."""

    def __init__(self, ways, late):
        self.ways, self.late, self.items, self.steps = ways, late, 0, 0
        self.x, self.y = jobs.dataset(48).tensors
        self.rng, self.buffer, self.loss = np.random.default_rng(0), np.zeros((4, 8), "f4"), 0.0
        self.db, self.threads = sqlite3.connect(":memory:"), set()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError
        self.threads.add(threading.current_thread())
        self.items += 1
        ways = self.ways if self.items > self.late else ()
        x = self.x[4 * index : 4 * index + 4] + self.draw(ways) + self.loss * ("loss" in ways)
        if "sqlite" in ways:
            x = x + self.db.execute("select 1").fetchone()[0]
        if "buffer" in ways:
            self.buffer[:] = x.numpy()
            x = torch.from_numpy(self.buffer)
        return x, self.y[4 * index : 4 * index + 4]

    def draw(self, ways):
        draws = {
            "torch": lambda: torch.rand(()).item(),
            "numpy": np.random.rand,
            "python": random.random,
            "private": self.rng.random,
        }
        return sum(draw() for name, draw in draws.items() if name in ways)

    def step(self, model, batch):
        self.steps += 1
        time.sleep(0.0005)  # a thread would get ahead
        ways = self.ways if self.steps > self.late else ()
        loss = F.cross_entropy(model(batch[0] + self.draw(ways)), batch[1])
        self.loss = loss.item()
        if "writes" in ways:
            self.x.mul_(0.9)
        return loss


WAYS = ("torch", "numpy", "python", "private", "loss", "sqlite", "buffer", "writes")
WRAPPERS = {
    "loader": lambda data: DataLoader(data, None, shuffle=True),
    "generator": lambda data: (data[index % 12] for index in range(24)),
    "tensors": lambda data: DataLoader(TensorDataset(data.x, data.y), 4, shuffle=True),
}


@settings(max_examples=25)
@given(
    st.sets(st.sampled_from(WAYS), min_size=1),
    st.integers(0, 18),
    st.sampled_from(list(WRAPPERS)),
    st.integers(0, 99),
)
def test_default_training_gives_the_weights_of_plain(eager, ways, late, wrapper, seed):
    def trained(**options):
        model, data = jobs.classifier(dropout=0.3), Entangled(ways, late)
        source = WRAPPERS[wrapper](data)
        run = jobs.train(model, source, step=data.step, steps=24, seed=seed, **options)
        assert data.threads <= {threading.current_thread()}
        return model, run, data.draw(WAYS)

    model, run, next_draw = trained(kernels=False, fused=False)
    plain_model, _, plain_draw = trained(plain=True)
    jobs.assert_same_weights(model, plain_model)
    assert next_draw == plain_draw and "--prefetch 2" in run.notes["prefetch"]


@pytest.mark.parametrize(
    "job",
    [
        lambda: ("mlp", "digits"),
        lambda: (jobs.classifier(0.5), DataLoader(jobs.dataset(), 4, True, num_workers=1)),
    ],
)
def test_a_thread_over_a_safe_source_changes_no_bit(eager, job):
    run, plain = (
        jobs.train(*job(), epochs=2, seed=3, **options)
        for options in ({"kernels": False, "fused": False}, {"plain": True})
    )
    jobs.assert_same_weights(run.model, plain.model)
    assert run.notes["prefetch"].startswith("On a thread")
    assert run.gauges.queued_batches.iloc[-1] > 0


def test_workers_are_not_enough_if_the_sampler_could_share_state():
    class Curriculum(RandomSampler):
        pass

    data = jobs.dataset()
    for options in (
        {"sampler": Curriculum(data)},
        {"shuffle": True, "generator": torch.Generator()},
        {"batch_sampler": [[0, 1], [2, 3]]},
    ):
        assert not auto_prefetch.is_safe_on_a_thread(DataLoader(data, num_workers=1, **options))


def test_the_users_own_prefetch_stage_is_reported_and_not_doubled():
    run = jobs.train(jobs.classifier(), perfnb.prefetch(jobs.loader()), epochs=2)
    assert "own prefetch" in run.notes["prefetch"]
    assert run.gauges.queued_batches.iloc[-1] == 6


def test_an_epoch_of_one_batch_is_not_watched_for_ever():
    run = jobs.train("mlp", batch_size=4096, epochs=3)
    assert "only one batch" in run.notes["prefetch"]


def test_a_run_after_an_interrupt_waits_for_the_thread_that_is_still_in_the_source():
    inside = threading.Event()

    def source():
        for turn, batch in enumerate(jobs.loader(80)):
            if turn == 1:
                inside.set()
                time.sleep(1)
            yield batch

    def stop(scores, y):
        inside.wait(10)
        raise KeyboardInterrupt

    batches = source()
    with pytest.raises(KeyboardInterrupt):
        jobs.train(jobs.classifier(), batches, loss=stop, prefetch=2)
    assert len(jobs.train(jobs.classifier(), batches).steps) == 3
