"""`--fail-if-slower` exits with 0 only for what it tested."""

import numpy as np
import pytest

from perfnb.__main__ import main
from tests.support.made_up import benchmark, in_turns, run

STEADY = [1, 1.004, 0.997, 1.002, 0.999]


@pytest.fixture
def gate(capsys):
    def check(*refs):
        status = main(["compare", *refs, "--fail-if-slower", "5%"])
        said = capsys.readouterr().err
        assert said.count("\n") == bool(status)
        return status, said

    return check


def test_equal_set_ups_pass(gate):
    in_turns(main=1, branch=1)
    assert gate("main", "branch") == (0, "")


@pytest.mark.parametrize(
    ("status", "refs"),
    [
        ("failed", ["main", "branch"]),
        ("failed", ["branch", "main"]),
        ("crashed", ["main", "branch,other"]),
        ("interrupted", ["main", "other", "branch"]),
    ],
)
def test_one_lost_run_among_good_ones_fails(status, refs, gate):
    lost = run("branch", status=status)
    in_turns(main=1, branch=1, other=1)
    code, said = gate(*refs)
    assert code == 2 and f"did not finish ({lost.id}: {status})" in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"parameters": 5}, "5 parameters against 50"),
        ({"curve": lambda step: step * np.nan}, "became NaN"),
        ({"curve": lambda step: 1 + 0 * step}, "much worse train/loss"),
        ({"environment": {"cpu": "a faster one"}}, "different hardware"),
    ],
)
def test_a_faster_candidate_of_another_job_fails(options, cause, gate):
    for scale in STEADY:
        run("main", scale, parameters=50), run("branch", scale / 2, **options)
    status, said = gate("main", "branch")
    assert status == 2 and cause in said


def test_too_few_or_too_noisy_runs_fail_even_if_they_look_fast(gate):
    run("main"), run("branch", 0.5)
    assert "at least two timings" in gate("main", "branch")[1]
    run("main"), run("branch", 1)
    assert "Too noisy to pass" in gate("main", "branch")[1]


def test_runs_of_an_older_commit_do_not_dilute_the_candidate(gate):
    for turn, scale in enumerate(STEADY * 4):
        run("main", scale, environment={"git_commit": str(turn)})
        run("branch", scale * 0.9, environment={"git_commit": "old"})
    assert gate("main", "branch")[0] == 0
    run("branch", 1.5, environment={"git_commit": "new"})
    assert "differ among themselves in git_commit" in gate("main", "branch")[1]


def test_a_failed_baseline_is_not_replaced_by_a_candidate(gate):
    run("main", status="failed")
    in_turns(branch=1, other=1)
    assert "The baseline main failed" in gate("main", "branch", "other")[1]


@pytest.mark.parametrize(
    ("times", "options", "status"),
    [
        ({"old": STEADY, "new": STEADY[::-1]}, {}, 0),
        ({"old": STEADY, "new": [2] * 5}, {}, 1),
        ({"old": STEADY, "new": [0.5, 2, 1, 0.7, 1.4]}, {}, 2),
        ({"old": [1], "new": [0.5]}, {}, 2),
        ({"old": STEADY}, {}, 2),
        ({"old": STEADY, "new": STEADY, "bad": []}, {"errors": ["bad"]}, 2),
        ({"old": STEADY, "new": STEADY}, {"status": "interrupted"}, 2),
    ],
)
def test_one_benchmark(times, options, status, gate):
    assert gate(benchmark("calls", {"call": times}, **options).id)[0] == status


def test_stored_benchmarks_must_all_have_timed_every_case(gate):
    def timed(name, scale, cases=("small", "large"), **options):
        benchmark(name, {case: {"f": [scale] * 3, "g": [scale] * 3} for case in cases}, **options)

    for scale in STEADY:
        for name in ("main", "same", "flaky"):
            timed(name, scale)
        timed("fewer", scale, ["small"])
    timed("flaky", 1, errors=["g"])
    assert gate("main", "same") == gate("fewer", "main") == (0, "")
    assert "Not every benchmark timed large" in gate("main", "fewer")[1]
    assert "g of flaky failed" in gate("main", "flaky")[1]
