import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset

from perfnb.speedups import registry
from perfnb.speedups.target import Target
from tests.support import jobs

LAYOUTS = [
    lambda: torch.randn(12),
    lambda: torch.randn(3, 12).T,
    lambda: torch.randn(12, 2, 3, 4).permute(0, 3, 1, 2),
    lambda: torch.randint(9, (12, 2, 2), dtype=torch.uint8),
    lambda: torch.ones(1, 3).expand(12, 3),
]


def epoch(loader, fast):
    torch.manual_seed(0)
    with registry.applied(Target(), {"batched_fetch": True} if fast else {}):
        return list(loader), torch.get_rng_state()


@given(
    st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=3),
    st.lists(st.sampled_from([list, np.array, torch.tensor]), max_size=2),
    st.lists(st.integers(-2, 5), min_size=6, max_size=9),
    st.integers(1, 7),
    st.booleans(),
)
def test_the_batches_are_torchs_own(makers, subsets, indices, size, shuffle):
    dataset = TensorDataset(*(make() for make in makers))
    for kind in subsets:
        dataset = Subset(dataset, kind(indices))
    loader = DataLoader(dataset, size, shuffle)
    ours, theirs = epoch(loader, True), epoch(loader, False)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for mine, stock in zip(ours[0], theirs[0], strict=True):
        assert type(mine) is type(stock)
        assert [t.is_contiguous() for t in mine] == [t.is_contiguous() for t in stock]


def test_train_fetches_no_single_rows_unless_it_is_plain(monkeypatch):
    rows, stock = [], TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda d, i: rows.append(i) or stock(d, i))
    jobs.train(jobs.classifier(), jobs.loader())
    assert not rows
    jobs.train(jobs.classifier(), jobs.loader(), plain=True)
    assert rows


def test_a_subclass_and_a_bad_index_are_left_to_torch():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert epoch(DataLoader(Doubled(torch.ones(2)), 2), True)[0][0].tolist() == [2, 2]
    with pytest.raises(IndexError):
        epoch(DataLoader(TensorDataset(torch.ones(2)), 2, sampler=[0, 2]), True)
