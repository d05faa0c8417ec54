import gc
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from perfnb.speedups.freeze_gc import anything_frozen
from perfnb.trials.state import State

RNG = np.random.default_rng(0)


class NamesAGlobal(Dataset):
    def __getitem__(self, index):
        return sum(RNG.random() for _ in range(2))


class CountsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([self.epoch])


def closure():
    generator = torch.Generator()
    return lambda: float(torch.rand(1, generator=generator))


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        (DataLoader(NamesAGlobal(), sampler=[0]), lambda loader: float(next(iter(loader)))),
        (DataLoader(range(9), sampler=CountsEpochs()), lambda loader: int(next(iter(loader)))),
        (closure(), lambda call: call()),
        (partial(lambda rng: rng.random(), rng=random.Random()), lambda call: call()),
        ({"train": [np.random.RandomState()]}, lambda held: held["train"][0].rand()),
    ],
    ids=["global", "epoch counter", "closure", "partial", "containers"],
)
def test_private_streams_are_put_back(source, draw):
    state = State(source)
    first, second = draw(source), draw(source)
    state.restore()
    assert draw(source) == first != second


def test_the_search_runs_none_of_an_objects_own_code():
    class Touchy:
        def __init__(self):
            self.rng, self.loop = random.Random(), self

        def __getattribute__(self, name):
            raise KeyError(name)

    touchy = Touchy()
    rng, state = object.__getattribute__(touchy, "rng"), State(touchy)
    first = rng.random()
    state.restore()
    assert rng.random() == first


def test_what_a_trial_froze_is_thawed_but_not_what_the_user_froze():
    before = State()
    gc.freeze()
    try:
        State().restore()
        assert anything_frozen()
    finally:
        before.restore()
    assert not anything_frozen()
