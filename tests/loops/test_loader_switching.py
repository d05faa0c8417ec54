"""A DataLoader's pass, while its workers and prefetch are switched."""

import gc
import multiprocessing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import perfnb
from perfnb.loops.interception import Interceptor
from perfnb.speedups.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SETUPS = [{}, {"prefetch": 2}, {"workers": 1}, {"workers": 0}, {"workers": 2, "prefetch": 3}]


class Numbers(Dataset):
    def __len__(self):
        return 41

    def __getitem__(self, index):
        return index, getattr(get_worker_info(), "num_workers", 0)


def switching():
    interceptor = Interceptor(Target(own_loop=True))
    interceptor.may_switch_loaders = True
    return interceptor


@settings(max_examples=12)
@given(
    st.sampled_from([{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]),
    st.sampled_from([None, 3]),
    st.dictionaries(st.integers(0, 25), st.sampled_from(SETUPS), max_size=4),
)
def test_no_batch_is_lost_repeated_or_reordered(own, size, switches):
    def epochs(on_batch):
        torch.manual_seed(0)
        loader, seen = DataLoader(Numbers(), size, shuffle=True, **own), []
        for _ in range(1 if own.get("persistent_workers") else 2):
            for indices, _ in loader:
                on_batch(len(seen))
                seen.append(torch.as_tensor(indices).tolist())
        return seen, torch.rand(1)

    with (interceptor := switching()).installed():
        ours = epochs(lambda at: at in switches and interceptor.switch(switches[at]))
    assert ours == epochs(lambda at: None)


def test_workers_take_over_in_mid_epoch_and_the_iterator_outlives_the_block():
    with (interceptor := switching()).installed():
        batches = iter(DataLoader(Numbers(), None))
        seen = [next(batches) for _ in range(3)]
        interceptor.switch({"workers": 2, "prefetch": 2})
        seen += [next(batches) for _ in range(8)]
    indices, workers = zip(*seen, *batches, strict=True)
    assert indices == tuple(range(41)) and (workers[0], workers[10], workers[-1]) == (0, 2, 0)


def test_a_break_ends_the_workers_and_a_persistent_loader_works_afterwards():
    before = set(multiprocessing.active_children())
    own = DataLoader(Numbers(), 4, num_workers=1, persistent_workers=True)
    with perfnb.faster(workers=1, prefetch=2):
        for loader in (DataLoader(Numbers(), 4), own, own):
            for at, _ in enumerate(loader):
                if at == 2:
                    break
        gc.collect()
        assert len(set(multiprocessing.active_children()) - before) == 1
    assert [sum(len(batch[0]) for batch in own) for _ in range(2)] == [41, 41]


def test_a_stream_gets_no_workers_and_the_reason_is_given():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with pytest.warns(UserWarning, match="IterableDataset"), perfnb.faster(workers=2) as applied:
        assert [int(batch) for batch in DataLoader(Stream())] == list(range(5))
    assert "IterableDataset" in applied.left_out["workers"]
