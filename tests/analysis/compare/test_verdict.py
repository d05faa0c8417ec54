import math

import numpy as np
import pytest
from scipy import stats

from perfnb.analysis.compare.verdict import judge, judge_rounds

NAN = math.nan
OLD, NEW = [10.2, 9.9, 10.4, 10.0, 9.7], [8.1, 8.3, 8.9, 7.8, 8.0]


@pytest.mark.parametrize(("paired", "new"), [(True, NEW), (False, NEW), (False, NEW[:3])])
def test_an_interval_is_scipys_on_the_logarithms(paired, new):
    logs = np.log(OLD), np.log(new)
    test = stats.ttest_rel(*logs) if paired else stats.ttest_ind(*logs, equal_var=False)
    found = judge(OLD, {"new": new}, paired=paired)["new"]
    assert [found.low, found.high] == pytest.approx(np.exp(test.confidence_interval()))
    assert found.speedup == pytest.approx(stats.gmean(OLD) / stats.gmean(new))
    assert (found.runs, found.verdict) == (len(new), "faster")


def test_a_textbook_interval():
    # Log gains of 0.1, 0.2 and 0.3: mean 0.2, standard error 0.1/√3, and t = 4.3027 for 2 degrees.
    found = judge(np.exp([0.1, 0.2, 0.3]), {"new": [1, 1, 1]}, paired=True)["new"]
    assert np.log([found.low, found.high]) == pytest.approx([-0.04841, 0.44841], abs=1e-5)
    assert found.verdict == "inconclusive"


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(
    ("baseline", "times", "speedup", "word"),
    [
        ([2], [1], 2, "untested"),
        ([2, 2, 2], [1], 2, "untested"),
        ([2, 2], [NAN, NAN], NAN, "failed"),
        ([2, 2], [], NAN, "failed"),
        ([], [1, 1], NAN, "untested"),
        ([2, 2, 2], [4, 0, 4], 0.5, "slower"),
        ([0.1] * 3, [0.1] * 7, 1, "equivalent"),
        ([1, 1.001, 1], [1.01, 1.011, 1.011], 0.99, "equivalent"),
    ],
)
def test_few_missing_and_constant_times(paired, baseline, times, speedup, word):
    found = judge(baseline, {"x": times}, paired=paired)["x"]
    assert found.verdict == word
    assert found.speedup == pytest.approx(speedup, rel=1e-3, nan_ok=True)


def test_pairs_are_by_position_and_cancel_drift():
    drift = np.array([1, 2, 4, 8, 16.0])
    found = judge(drift * [1, NAN, 1, 1, 1], {"x": drift * [0.9, 0.9, 0.9, NAN, 0.9]}, paired=True)
    assert (found["x"].runs, found["x"].verdict) == (3, "faster")
    assert found["x"].speedup == pytest.approx(1 / 0.9)


@pytest.mark.parametrize(
    ("p_values", "proven"),
    [
        ((0.04,), [True]),
        ((0.01, 0.02, 0.04), [True, True, True]),  # Bonferroni would prove only the first
        ((0.04, 0.01, 0.03), [False, True, False]),  # 0.03 > 0.05 / 2 ends it, for 0.04 too
        ((0.02, 0.02, 0.02), [False, False, False]),
    ],
)
def test_holms_procedure(p_values, proven):
    noise = np.array([-0.1, 0.1] * 3)
    gains = [stats.t.isf(p / 2, 5) * stats.sem(noise) + noise for p in p_values]
    candidates = {str(at): np.exp(-gain) for at, gain in enumerate(gains)}
    found = judge([1] * 6, candidates | {"broken": [], "once": [1]}, paired=True)
    assert [found[name].verdict == "faster" for name in candidates] == proven
    assert [found[name].low > 1 for name in candidates] == proven


@pytest.mark.parametrize(
    ("paired", "counts", "spreads"),
    [(True, (5, 5), (0.03, 0.03)), (False, (6, 6), (0.02, 0.02)), (False, (10, 5), (0.02, 0.08))],
)
def test_intervals_cover_the_truth_95_times_in_100(paired, counts, spreads):
    generator, covered = np.random.default_rng(0), []
    for _ in range(3000):
        drift = generator.lognormal(0, 0.3, counts[0]) if paired else 1
        old, new = (generator.lognormal(0, s, n) for s, n in zip(spreads, counts, strict=True))
        found = judge(1.3 * old * drift, {"new": new * drift}, paired=paired)["new"]
        covered.append(found.low < 1.3 < found.high)
    assert 0.937 < np.mean(covered) < 0.963


@pytest.mark.parametrize("counts", [(10, 2), (2, 10), (30, 3)])
def test_a_few_runs_against_many_raise_no_more_false_alarms(counts):
    generator, alarms = np.random.default_rng(0), []
    for _ in range(1500):
        old, new = (generator.lognormal(0, 0.05, count) for count in counts)
        alarms.append(judge(old, {"new": new}, paired=False)["new"].verdict in ("faster", "slower"))
    assert np.mean(alarms) < 0.05


@pytest.mark.parametrize("paired", [True, False])
def test_many_candidates_raise_no_more_false_alarms_than_one(paired):
    generator, alarms, covered = np.random.default_rng(1), [], []
    for _ in range(1000):
        old, *same, better = generator.lognormal(0, 0.05, (7, 6))
        candidates = {str(at): times for at, times in enumerate(same)} | {"better": better / 1.2}
        found = judge(old, candidates, paired=paired)
        better = found.pop("better")
        covered.append(better.low < 1.2 < better.high)
        alarms.append(any(v.verdict in ("faster", "slower") for v in found.values()))
    assert 0.01 < np.mean(alarms) < 0.06 and np.mean(covered) > 0.95


@pytest.mark.parametrize(
    ("gains", "settled", "promising", "holds"),
    [
        ([], False, False, False),
        ([0.4], True, False, False),
        ([1.1], False, False, False),
        ([1.2], False, True, False),
        ([1.3, 2.5], False, True, True),  # unproven, but a plain gain in each round
        ([1.3, 2.5, 1.3, 9], False, True, False),  # enough rounds, so it needs proof
        ([1.2, 1.21, 1.19], True, True, True),
        ([1.025, 1.026, 1.024], True, False, True),  # proven, but too small to keep
        ([0.8, 1.25] * 15, True, False, False),  # it has had the most rounds
    ],
)
def test_the_decisions_of_a_search(gains, settled, promising, holds):
    found = judge_rounds(gains, [1] * len(gains))
    assert (found.is_settled, found.is_promising, found.holds) == (settled, promising, holds)
