import pytest
import torch

import perfnb
from perfnb.benchmarks import overhead_suite, timing


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(overhead_suite, "JOBS", {"a tiny step": (2, 4)})
    monkeypatch.setattr(overhead_suite, "TURNS", 2)
    monkeypatch.setattr(overhead_suite, "WHOLE_RUN", 5)
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 1e-3)


def test_the_suite_stores_one_run_with_the_peers_and_draws_no_random_number(small):
    before = torch.get_rng_state()
    result = perfnb.bench("overhead", repeats=2, device="cpu", display=False)
    peers = {"unwatched", "perfnb profile", "torch.profiler", "TensorBoard, 3 scalars"}
    assert set(result.table.index) == peers and perfnb.runs().id.tolist() == [result.id]
    assert torch.equal(torch.get_rng_state(), before)


def test_the_profiled_side_sees_its_own_turns_and_no_others(tmp_path):
    loop, profile = (
        overhead_suite._Loop(2, 4, torch.device("cpu")),
        overhead_suite._Profile(tmp_path),
    )
    with profile.recorder.running():
        for _ in range(3):
            with profile.watching():
                loop.steps(4)
            loop.steps(5)
    assert profile.recorder.record.steps.read()["samples"].tolist() == [2] * 12
