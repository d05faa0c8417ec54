import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import perfnb
from perfnb.data import auto
from tests.support import jobs


def decided(timing, has_workers=False):
    """The choice, and whether a thread was ever tried, for made-up timings."""
    decision, tried = auto.decide(has_workers), False
    threaded = next(decision)
    try:
        while True:
            tried |= threaded
            threaded = decision.send(timing(threaded))
    except StopIteration as done:
        return done.value, tried


@pytest.mark.parametrize(("load", "step"), [(50e-6, 200e-6), (0.001, 0.1)])
def test_cheap_loading_stays_inline_without_a_trial(load, step):
    choice, tried = decided(lambda _: auto.Timing(load, 0, step))
    assert not choice.threaded and not tried and "too little" in choice.reason


def test_blocked_loading_gets_a_thread_without_a_trial():
    choice, tried = decided(lambda _: auto.Timing(0.01, 0.0099, 0.01))
    assert choice.threaded and not tried


@pytest.mark.parametrize(
    ("with_thread", "wins", "said"), [(0.011, True, "1.82×"), (0.025, False, "0.80×")]
)
def test_loading_that_computes_is_settled_by_a_trial(with_thread, wins, said):
    choice, tried = decided(
        lambda threaded: auto.Timing(0, 0, with_thread) if threaded else auto.Timing(0.01, 0, 0.01)
    )
    assert tried and choice.threaded == wins and said in choice.reason


def test_a_hazard_rules_out_even_a_trial_and_says_what_is_lost():
    choice, tried = decided(lambda _: auto.Timing(0.01, 0.01, 0.01, "a hazard"))
    assert not choice.threaded and not tried and "at most 2.00×" in choice.reason


class Slow(Dataset):
    def __init__(self, noise):
        self.data, self.noise, self.threads = jobs.dataset(48), noise, set()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(0.002)
        self.threads.add(threading.current_thread().name)
        x, y = self.data[index]
        return x + self.noise(), y


@pytest.mark.parametrize(
    ("noise", "dropout", "threaded"),
    [
        (lambda: 0, 0.5, True),
        (lambda: torch.rand(()), 0.0, True),
        (lambda: random.random() + np.random.rand(), 0.5, True),
        (lambda: torch.rand(()), 0.5, False),
    ],
)
def test_auto_keeps_a_seeded_run_the_same(noise, dropout, threaded):
    def trained(**options):
        model, data = jobs.classifier(dropout), Slow(noise)
        batches = DataLoader(data, 4, shuffle=True)
        run = jobs.train(model, batches, val=jobs.loader(), steps=30, seed=5, **options)
        return model, data, run, torch.rand(1)

    model, data, run, next_draw = trained()
    plain_model, _, _, plain_draw = trained(plain=True)
    jobs.assert_same_weights(model, plain_model)
    assert next_draw == plain_draw
    assert ("perfnb-prefetch" in data.threads) == threaded
    assert run.notes["prefetch"].startswith("On a thread" if threaded else "Inline")
    assert threaded or (
        "unrepeatable" in run.notes["prefetch"] and "gives up" in run.notes["prefetch"]
    )


def endless_loader(model):
    batches = jobs.loader(shuffle=True, batch_size=5)
    while True:
        for batch in batches:
            time.sleep(0.003)
            yield batch


def self_labelled(model):
    for x, _ in endless_loader(model):
        yield x, model[0](x)[:, :7].argmax(1)


def reused_buffer(model):
    buffers = itertools.cycle(torch.empty(2, 5, 8))
    for x, y in endless_loader(model):
        yield next(buffers).copy_(x), y


def sampled_by_the_global_generator(model):
    return DataLoader(Slow(lambda: 0), 4, shuffle=True, generator=torch.manual_seed(0))


@pytest.mark.parametrize(
    ("source", "dropout", "reason"),
    [
        (endless_loader, 0.5, "unrepeatable"),
        (sampled_by_the_global_generator, 0.5, "unrepeatable"),
        (self_labelled, 0, "calls the model"),
        (reused_buffer, 0, "share memory"),
    ],
)
def test_sources_that_a_thread_would_change_stay_inline(source, dropout, reason):
    model = jobs.classifier(dropout)
    note = jobs.train(model, source(model), steps=12).notes["prefetch"]
    assert note.startswith("Inline") and reason in note


def test_the_users_own_prefetch_stage_is_reported_and_not_doubled():
    run = jobs.train(jobs.classifier(), perfnb.prefetch(jobs.loader()), epochs=2)
    assert "own prefetch" in run.notes["prefetch"]
    assert run.gauges.queued_batches.iloc[-1] == 6


def test_an_epoch_of_one_batch_is_not_watched_for_ever():
    run = jobs.train(jobs.classifier(), jobs.loader(16), epochs=3)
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
