import pytest
import torch

import perfnb
from perfnb.suites import overhead
from perfnb.trials import timing


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(overhead, "JOBS", {"a tiny step": (2, 4)})
    monkeypatch.setattr(overhead, "TURNS", 2)
    monkeypatch.setattr(overhead, "WHOLE_RUN", 5)
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 1e-3)


def test_the_suite_stores_one_run_with_the_peers_and_draws_no_random_number(small):
    before = torch.get_rng_state()
    result = perfnb.bench("overhead", repeats=2, device="cpu", display=False)
    peers = {"unwatched", "perfnb profile", "torch.profiler", "TensorBoard, 3 scalars"}
    assert set(result.table.index) == peers and perfnb.runs().id.tolist() == [result.id]
    assert torch.equal(torch.get_rng_state(), before)


def test_the_profiled_side_sees_its_own_turns_and_no_others(tmp_path):
    loop, profile = (
        overhead._Loop(2, 4, torch.device("cpu")),
        overhead._Profile(tmp_path),
    )
    with profile.recorder.running():
        for _ in range(3):
            with profile.watching():
                loop.steps(4)
            loop.steps(5)
    assert profile.recorder.record.steps.read()["samples"].tolist() == [2] * 12
