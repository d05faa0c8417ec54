import pickle
import random
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfnb
from perfnb.data.images import loader as loader_module
from perfnb.data.images.image_files import Folder
from perfnb.data.images.pipeline import Budget, Pipeline
from tests.support.pictures import LAYOUTS, RAW, epoch, noise, numbered, numbers, write

COUNT = 29


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    samples = [(noise(n), n % 3) for n in range(COUNT)]
    return {name: write(tmp_path_factory.mktemp("set"), name, samples) for name in LAYOUTS}


def load(path, **options):
    return perfnb.images(path, **{"batch_size": 4, "image_size": 8, "seed": 1} | options)


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("perfnb")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_comes_once_an_epoch_with_its_label_in_a_new_order(tmp_path, layout):
    loader = load(write(tmp_path, layout, [(numbered(n), n % 3) for n in range(COUNT)]), **RAW)
    assert (len(loader), loader.batch_size, loader.classes) == (8, 4, ["0", "1", "2"])
    assert [len(labels) for _, labels in loader] == [4] * 7 + [1]
    orders = set()
    for inputs, labels in (epoch(loader) for _ in range(3)):
        assert (inputs.dtype, labels.dtype) == (torch.float32, torch.int64)
        order = numbers(inputs)
        assert sorted(order) == list(range(COUNT))
        assert labels.tolist() == [n % 3 for n in order]
        orders.add(tuple(order))
    assert len(orders) == 3


@settings(max_examples=40)
@given(
    st.sampled_from(LAYOUTS),
    st.integers(1, 40),
    st.integers(0, 9),
    st.sampled_from([1, 5000, 30_000, None]),
    st.booleans(),
)
def test_a_seed_fixes_every_sample(noisy, layout, batch_size, workers, max_bytes, train):
    reference = load(noisy[layout], workers=0, train=train)
    other = load(
        noisy[layout], batch_size=batch_size, workers=workers, max_bytes=max_bytes, train=train
    )
    for _ in range(2):
        assert same(epoch(reference), epoch(other))


def test_crops_change_with_seed_and_epoch_but_not_for_validation(tmp_path):
    write(tmp_path, "folders", [(noise(0), 0)])
    loader, val = load(tmp_path), load(tmp_path, train=False)
    seen = [epoch(source)[0] for source in (loader, loader, load(tmp_path, seed=2), val, val)]
    assert len({inputs.numpy().tobytes() for inputs in seen}) == 4
    assert torch.equal(*seen[3:])


def test_without_a_seed_it_follows_torchs_and_with_one_it_draws_nothing(noisy):
    def after(seed):
        loader = load(noisy["folders"], seed=None)
        torch.manual_seed(seed)
        return epoch(loader)

    assert same(after(0), after(0))
    assert not same(after(0), after(1))

    def states():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()

    before = states()
    epoch(load(noisy["parquet"]))
    np.testing.assert_equal(states(), before)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("world", [2, 9])
def test_ranks_see_together_what_one_process_sees_at_the_joined_batch(noisy, layout, world):
    whole = load(noisy[layout], batch_size=4 * world)
    unseeded = load(noisy[layout], seed=None)
    ranks = [unseeded.copy(rank=rank, world=world, given_seed=1) for rank in range(world)]
    for _ in range(2):
        shares = [list(rank) for rank in ranks]
        assert list(map(len, shares)) == list(map(len, ranks))
        for step, batch in enumerate(whole):
            assert same(batch, epoch(share[step] for share in shares if step < len(share)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_decoder_alone_turns_encoded_batches_into_the_same_ones(noisy, layout):
    loader = load(noisy[layout], seed=None)
    copy, decoder = pickle.loads(pickle.dumps((loader, loader.decoder)))
    for number in (1, 2):
        items = pickle.loads(pickle.dumps(list(loader.encoded(number))))
        expected = epoch(map(torch.from_numpy, decoder(batch, number, {})) for batch in items)
        assert same(epoch(loader), expected)
        assert same(epoch(copy), expected)


@pytest.mark.parametrize(("layout", "workers"), [("folders", 0), ("tar", 1), ("parquet", 1)])
def test_the_stock_loader_gives_the_same_crops_to_pillows_rounding(noisy, layout, workers):
    ours = load(noisy[layout], image_size=16, **RAW)
    stock = ours.copy(recipe=replace(ours.recipe, stock=True), workers=workers)
    (x, y), (stock_x, stock_y) = epoch(ours), epoch(stock)
    assert torch.equal(y, stock_y)
    assert 0 < (x - stock_x).abs().max() <= 1.01


def test_batches_that_are_kept_never_change_and_the_others_are_reused(noisy):
    loader, kept = load(noisy["tar"]), []
    for _ in range(3):
        kept += [(inputs[1:, 0], inputs[1:, 0].clone()) for inputs, _ in loader][::3]
    assert all(torch.equal(*pair) for pair in kept)
    del kept
    before = loader._cache.stats().hits
    assert sum(1 for _ in loader) == 8
    assert loader._cache.stats().hits >= before + 3


@pytest.mark.parametrize("max_bytes", [1, 9000, 20_000])
def test_a_slow_consumer_keeps_the_stages_within_the_budget(noisy, monkeypatch, max_bytes):
    """Counted from what the pipeline really holds, and from the budget's own books."""
    made, booked, take = [], [], Budget.take

    def watched(budget, *asked):
        had_room = take(budget, *asked)
        booked.append(sum(budget.held.values()))
        return had_room

    monkeypatch.setattr(Budget, "take", watched)
    monkeypatch.setattr(loader_module, "Pipeline", lambda *a: made.append(Pipeline(*a)) or made[0])
    file = max(len(noise(n)) for n in range(COUNT))
    pixels, batch, held = 40 * 30 * 3, 4 * 3 * 8 * 8 * 4, []
    for _ in load(noisy["folders"], workers=4, max_bytes=max_bytes):
        time.sleep(0.005)
        with made[0]._lock:
            queued = sum(len(item.data) for item, _ in made[0]._items.values())
            held.append(queued + sum(b.array.nbytes for b in made[0]._batches.values()))
    assert max(held) <= max(booked) <= max_bytes + file + pixels + batch
    assert set(made[0].budget.held.values()) == {0}


def test_keeping_every_batch_reuses_only_the_buffers_within_the_cap(noisy):
    loader = load(noisy["folders"], workers=2)
    kept = [len(list(loader)) for _ in range(2)]
    assert (kept, loader._cache.stats().hits) == ([8, 8], 4)


@given(st.integers(1, 300), st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 120))))
def test_the_budget_keeps_its_three_promises(max_bytes, moves):
    budget, items = Budget(max_bytes, "abc"), {stage: [] for stage in "abc"}
    for stage, size in moves:
        if size % 4 == 0 and items[stage]:
            budget.give_back(stage, items[stage].pop(0))
        elif size:
            is_due = not items[stage] or sum(items[stage]) + size <= max_bytes // 6
            if budget.take(stage, size):
                items[stage].append(size)
            else:
                assert not is_due
        assert sum(sum(held) - max(held, default=0) for held in items.values()) <= max_bytes


def test_one_stage_may_use_all_that_is_shared():
    budget = Budget(600, "abc")
    assert [budget.take("a", 100) for _ in range(5)] == [True] * 4 + [False]
    assert [budget.take("b", 50) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_break_ends_the_threads_and_the_next_pass_is_a_whole_epoch(noisy, layout):
    loader, reference = load(noisy[layout], max_bytes=1), load(noisy[layout])
    for _ in loader:
        assert {thread.name for thread in threads()} >= {"perfnb-read-0", "perfnb-decode-0"}
        break
    assert threads() == []
    iter(reference)
    assert threads() == []
    assert same(epoch(loader), epoch(reference))


def test_an_interrupt_returns_while_a_read_is_stuck(noisy, monkeypatch):
    free = threading.Event()

    def stuck(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        free.wait(60)
        return b""

    loader = load(noisy["folders"], workers=1)
    monkeypatch.setattr(Folder, "read", stuck)
    with pytest.raises(KeyboardInterrupt):
        epoch(loader)
    assert "perfnb-read-0" in [thread.name for thread in threads()]
    free.set()


def test_an_unforeseen_error_on_a_thread_reaches_the_loop(noisy, monkeypatch):
    loader = load(noisy["folders"])
    monkeypatch.setattr(Folder, "read", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        epoch(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"image_size": (8, 8)}, "image_size is"),
        ({"image_size": 10**6}, "One batch would take"),
        ({"workers": "many"}, "workers is"),
        ({"workers": 10**6}, "at most"),
        ({"train": "val"}, "train is"),
        ({"augment": "yes"}, "augment is"),
        ({"split": "val"}, "no validation split"),
        ({"transform": "flip"}, "give a function"),
        ({"value_range": 4095}, "two numbers"),
        ({"value_range": (9, 9)}, "at least 10"),
        ({"seed": -1}, "seed is"),
        ({"max_bytes": "1GB"}, "max_bytes is"),
        ({"mean": (1, 2)}, "each of R, G and B"),
        ({"std": 0}, "above 0"),
        ({"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}, "multiply both by 255"),
    ],
)
def test_mistakes_are_named(noisy, options, message):
    with pytest.raises(perfnb.PerfnbError, match=message):
        load(noisy["folders"], **options)
