import collections
import dataclasses
import itertools
import os
import signal
import threading
import time
import traceback

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from perfnb import PerfnbError, prefetch
from perfnb.data.stage import PrefetchStats, Stage
from perfnb.data.transfer import Transfer
from perfnb.data.trees import map_tensors, sample_count
from tests.support import jobs

Pair = collections.namedtuple("Pair", "image path")


@dataclasses.dataclass(frozen=True)
class Box:
    values: torch.Tensor
    label: str


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "perfnb-prefetch"]


def test_an_exception_arrives_in_its_turn_with_its_traceback():
    error = ValueError("fourth")

    def broken_source():
        yield from range(3)
        raise error

    seen = []
    with pytest.raises(ValueError, match="fourth") as caught:
        for item in prefetch(broken_source(), depth=8):
            seen.append(item)
    assert seen == [0, 1, 2] and caught.value is error
    assert "broken_source" in "".join(traceback.format_tb(error.__traceback__))


@pytest.mark.parametrize("how", ["break", "interrupt"])
def test_control_returns_while_the_source_is_blocked(how):
    blocked, release = threading.Event(), threading.Event()

    def source():
        yield 0
        blocked.set()
        release.wait(60)
        yield 1
        raise AssertionError("the source was called again after the loop had ended")

    try:
        for _ in prefetch(source()):
            blocked.wait(10)
            began = time.monotonic()
            if how == "break":
                break
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    except KeyboardInterrupt:
        assert how == "interrupt"
    assert time.monotonic() - began < 1
    assert workers()
    release.set()
    jobs.eventually(lambda: not workers())


@pytest.mark.parametrize("device", [None, "cpu"])
def test_batches_keep_their_types_order_and_values(device):
    def batch(i):
        t = torch.tensor([i])
        return {
            "z": Pair(t, "a.jpg"),
            "a": [t, ("b", None)],
            "m": collections.OrderedDict(k=Box(t, "c")),
        }

    found = list(prefetch(map(batch, range(5)), device=device, max_bytes=10**6))
    assert repr(found) == repr([batch(i) for i in range(5)])


def test_mapping_tensors_leaves_the_original_alone():
    original = collections.UserDict(x=torch.zeros(1), box=Box(torch.zeros(1), "c"))
    changed = map_tensors(original, lambda t: t + 1)
    assert type(changed) is collections.UserDict
    assert (changed["x"], changed["box"].values, original["x"], original["box"].values) == (
        1,
        1,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"scale": torch.tensor(1.0), "ids": torch.zeros(5, 9)}, 5),
        (["a", "b", "c"], 3),
        ({"text": ["a", "b"]}, 2),
        ([torch.zeros(4, 2), torch.zeros(4)], 4),
        (0.5, 1),
    ],
)
def test_samples_are_counted(batch, count):
    assert sample_count(batch) == count


@pytest.mark.parametrize(
    ("depth", "max_bytes", "ahead"), [(3, None, 3), (9, 800, 2), (9, 900, 3), (9, 1, 1)]
)
def test_it_runs_ahead_only_as_far_as_depth_and_bytes_allow(depth, max_bytes, ahead):
    loaded = []

    def source():
        for i in range(12):
            loaded.append(i)
            yield torch.full((100,), float(i))

    batches = prefetch(source(), depth=depth, max_bytes=max_bytes)
    iterator = iter(batches)
    next(iterator)
    jobs.eventually(lambda: len(loaded) >= 1 + ahead)
    time.sleep(0.1)
    assert len(loaded) == 1 + ahead
    assert next(iterator)[0] == 1 and batches.stats().queue_fill == 1
    assert [int(batch[0]) for batch in iterator] == list(range(2, 12))
    assert batches.stats().producer_wait > 0.05 and batches.stats().batches == 12


def test_a_starved_consumer_is_reported():
    batches = prefetch(time.sleep(0.02) for _ in range(6))
    list(batches)
    stats = batches.stats()
    assert stats.consumer_wait > 0.06 and stats.queue_fill < 0.5


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_seeded_shuffled_loader_gives_the_same_batches(num_workers):
    def epochs(wrap):
        torch.manual_seed(3)
        batches = wrap(DataLoader(range(40), 4, shuffle=True, num_workers=num_workers))
        return [(batch.tolist(), torch.rand(1).item()) for _ in range(3) for batch in batches]

    assert epochs(prefetch) == epochs(lambda batches: batches)


@pytest.mark.parametrize("source", [range(10), DataLoader(range(10), None)])
def test_a_one_shot_source_loses_nothing_to_a_break(source):
    batches = prefetch(iter(source), depth=4)
    assert [list(itertools.islice(batches, 3)) for _ in range(4)] == [
        [0, 1, 2],
        [3, 4, 5],
        [6, 7, 8],
        [9],
    ]


def test_length_follows_the_source():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    assert len(prefetch(jobs.loader())) == 4
    unsized = prefetch(DataLoader(Stream(), 2))
    assert unsized and len(list(unsized)) == 2
    with pytest.raises(TypeError):
        len(unsized)
    assert list(prefetch([])) == []


def test_the_thread_inherits_grad_mode_and_autocast():
    with torch.autocast("cpu"):
        products = prefetch(torch.eye(2) @ torch.eye(2) for _ in range(4))
        assert {product.dtype for product in products} == {torch.bfloat16}
    with torch.no_grad():
        assert not any(prefetch(torch.is_grad_enabled() for _ in range(4)))


@given(st.lists(st.sampled_from(["start", "stop", "next", "next"]), max_size=40), st.integers(1, 3))
def test_a_stage_keeps_order_however_it_is_switched(moves, depth):
    stage, seen = Stage(iter(range(15)), depth, None, Transfer(None), PrefetchStats()), []
    for move in moves:
        if move == "next":
            seen += itertools.islice(stage, 1)
        else:
            stage.start() if move == "start" else stage.stop(wait=0)
    assert seen + list(stage) == list(range(15))
    assert stage.stop(wait=None)


def test_a_dataset_from_a_cell_with_spawned_workers_is_refused_promptly(shell):
    result = shell.run_cell(
        "import perfnb, torch\n"
        "class Mine(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n"
        "part = torch.utils.data.Subset(Mine(), [0, 1])\n"
        "from torch.utils.data import DataLoader\n"
        "loader = DataLoader(part, num_workers=1, multiprocessing_context='spawn')\n"
        "perfnb.train(torch.nn.Linear(1, 1), loader)"
    )
    assert isinstance(result.error_in_exec, PerfnbError)
    assert all(word in str(result.error_in_exec) for word in ("Mine", ".py file", "num_workers=0"))
    assert isinstance(shell.run_cell("perfnb.prefetch(loader)").error_in_exec, PerfnbError)


@pytest.mark.parametrize(
    "options",
    [{"depth": 0}, {"max_bytes": 0}, {"device": "gpu"}, {"device": "cuda:99"}, {"iterable": 3}],
)
def test_mistakes_are_refused(options):
    with pytest.raises(PerfnbError):
        prefetch(**{"iterable": [], **options})


def test_it_stands_in_for_its_loader():
    wrapped = prefetch(jobs.loader())
    assert (len(wrapped), len(wrapped.dataset), wrapped.batch_size) == (4, 50, 16)
    assert not hasattr(prefetch([1]), "dataset")
