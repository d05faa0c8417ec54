import dataclasses

import numpy as np
import pytest
import torch
from numba import config

import perfnb
from perfnb.__main__ import main
from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.verdict import judge_rounds, word_for
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record
from perfnb.suites import kernels, memory
from perfnb.trials import timing
from perfnb.views.bench import results
from tests.support.jobs import FakeClock
from tests.support.kernel_checks import values


def shrunk(case):
    def cut(shape):
        return tuple(side if side < 17 else side // 16 + 3 for side in shape)

    operands = tuple(map(cut, case.operands))
    if "depthwise" in case.label:  # its groups are fixed
        return dataclasses.replace(case, shape=(1, case.shape[1], 5, 5))
    return dataclasses.replace(case, shape=cut(case.shape), operands=operands)


@pytest.fixture
def small(monkeypatch):
    cases = [
        dataclasses.replace(c, shape=(2, 3, 16 + i, 16 + i)) for i, c in enumerate(kernels.CASES)
    ]
    monkeypatch.setattr(kernels, "CASES", tuple(cases))
    monkeypatch.setattr(kernels, "FLOAT32_CPU_CASES", tuple(map(shrunk, kernels.FLOAT32_CPU_CASES)))
    monkeypatch.setattr(memory, "SIZES", (4096, 1 << 20))
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 1e-4)


def test_known_times_give_known_figures_and_warm_up_stays_apart():
    clock, order = FakeClock(), []

    def candidate(name, role, seconds, first=0):
        def call():
            clock.advance(seconds + (0 if name in order else first))
            order.append(name)

        return timing.Candidate(name, role, 1000, call)

    record = Record(
        "known", kind="bench", config={"suite": "kernels", "repeats": 6, "candidates": []}
    )
    candidates = [
        candidate("slow torch", "baseline", 8),
        candidate("fast torch", "baseline", 4),
        candidate("ours", "candidate", 2, first=100),
        candidate("worse", "candidate", 16),
        candidate("copy", "copy", 1),
    ]
    timing.time_case("case", candidates, 6, torch.device("cpu"), Recorder(record, clock), clock)
    comparison = Comparison(record)
    ours = comparison.cases.set_index("candidate").loc["ours"]
    assert ours.tolist() == pytest.approx(["case", 2, 0, 102, 500, 0.5, 2, 2, 2])
    assert comparison.table.verdict.to_dict() == {
        "torch": "baseline",
        "ours": "faster",
        "worse": "slower",
    }
    assert len({tuple(order[start : start + 10]) for start in range(10, 70, 10)}) > 1


def test_intervals_cover_the_truth_as_often_as_they_say():
    generator = np.random.default_rng(0)
    found = [
        judge_rounds(generator.lognormal(np.log(1.3), 0.1, 6), [1] * 6).row[:3] for _ in range(2000)
    ]
    assert 0.935 < np.mean([low < 1.3 < high for _, low, high in found]) < 0.965


@pytest.mark.parametrize(
    ("low", "high", "word"),
    [(0.99, 1.01, "equivalent"), (0.9, 1.2, "inconclusive"), (np.nan, np.nan, "untested")],
)
def test_verdicts(low, high, word):
    assert word_for(low, high) == word


@pytest.mark.parametrize("case", kernels.CASES, ids=lambda case: case.label)
def test_both_sides_of_a_case_compute_the_same(case):
    x = values((4, 3, 16, 16), "last")
    x = x.abs().byte() if case.pixels else x
    found, expected = (op(x, *(torch.ones(4, 3) + 0.5)) for op in (case.ours, case.theirs))
    torch.testing.assert_close(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize("case", kernels.FLOAT32_CPU_CASES, ids=lambda case: case.label)
def test_both_sides_of_a_float32_case_compute_the_same(case):
    case = shrunk(case)
    inputs = [values(shape) / 3 for shape in (case.shape, *case.operands)]
    torch.testing.assert_close(case.ours(*inputs), case.theirs(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("suite", "rows"), [("kernels", 15 * 5 + 3 * 3), ("memory", 2 * 4)])
def test_a_suite_is_shown_and_stored(small, suite, rows, capsys):
    state = torch.get_rng_state()
    result = perfnb.bench(suite, repeats=2, device="cpu", name="<b>")
    shown = capsys.readouterr().out
    assert len(result.cases) == rows and (result.cases["median"] > 0).all() and "GB/s" in shown
    assert torch.equal(state, torch.get_rng_state())
    stored = perfnb.load(result.id)
    assert stored.status == "finished" and Comparison(stored._record).cases.equals(result.cases)
    assert main(["show", "<b>"]) == 0 and capsys.readouterr().out == shown
    assert "&lt;b&gt;" in results.html(stored._record) and perfnb.runs().name.tolist() == ["<b>"]


def test_an_interrupted_suite_keeps_its_finished_cases(small, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    first, second, *_ = kernels.CASES
    monkeypatch.setattr(kernels, "CASES", (first, dataclasses.replace(second, ours=stop)))
    assert main(["bench", "kernels", "--repeats", "2", "--device", "cpu"]) == 130
    run = perfnb.load("last")
    assert run.status == "interrupted" and Comparison(run._record).cases.case.nunique() == 1


@pytest.mark.parametrize("variable", ["ENABLE_CUDASIM", "DISABLE_JIT"])
def test_emulation_is_not_timed(monkeypatch, variable):
    monkeypatch.setattr(config, variable, 1)
    for suite in ("kernels", "memory"):
        with pytest.raises(perfnb.PerfnbError, match=f"NUMBA_{variable}"):
            perfnb.bench(suite)
    assert perfnb.runs().empty


def test_a_misspelt_suite():
    with pytest.raises(perfnb.PerfnbError, match="Did you mean 'kernels'"):
        perfnb.bench("kernel")
