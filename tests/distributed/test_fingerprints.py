import os

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from perfnb.distributed.fingerprints import fingerprint
from perfnb.distributed.sharding import can_be_sharded


class Graph:
    def __init__(self, value):
        self.parts = {"x": torch.full((2,), value)}


class Opaque:
    __slots__ = ()


def of(items, **options):
    return fingerprint(DataLoader(items, 2, collate_fn=list, **options))


def test_objects_are_told_apart_by_what_they_hold():
    assert of([Graph(1)] * 4) == of([Graph(1)] * 4) != of([Graph(2)] * 4)
    assert of([Graph(1)] * 4) != of([Graph(1)] * 6)


def test_what_cannot_be_looked_into_or_is_sharded_already_has_none():
    assert of([Opaque()] * 4) is None
    assert of([1] * 4, sampler=DistributedSampler([1] * 4, 2, 0)) is None
    assert fingerprint(iter([1])) is None and not can_be_sharded(iter([1]))


class Noisy(Dataset):
    opened_in = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.opened_in = os.getpid()
        return torch.rand(2)


@pytest.mark.parametrize("workers", [0, 1])
def test_random_items_draw_alike_and_nothing_is_disturbed(workers):
    data, found = Noisy(), []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        found.append(of(data, num_workers=workers, shuffle=True))
        assert torch.equal(torch.get_rng_state(), before)
    assert found[0] == found[1] is not None
    assert data.opened_in == (None if workers else os.getpid())
