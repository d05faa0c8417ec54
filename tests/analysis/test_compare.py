"""`compare`, on stored runs whose times are known."""

import subprocess
import sys

import numpy as np
import pytest

import perfnb
from perfnb import PerfnbError
from perfnb.__main__ import main
from perfnb.analysis import differences
from perfnb.analysis.curves import POINTS, SPEED, STEP_TIME
from perfnb.analysis.digest import digest
from perfnb.records.record import GAUGE_COLUMNS
from tests.support import jobs, made_up
from tests.support.made_up import benchmark, in_turns, run

NOISE = np.random.default_rng(0).lognormal(0, 0.01, (40, 8))


def verdicts(*sides, **options):
    return perfnb.compare(*sides, **options).table.verdict.to_dict()


def warned(*sides):
    return " ".join(perfnb.compare(*sides).warnings)


def test_a_name_means_its_finished_runs_and_each_is_one_sample():
    in_turns(old=1, fast=0.5, slow=1.25, same=1)
    run("fast", 100, status="interrupted")
    run("fast", 100, status="failed")
    result = perfnb.compare("old", "fast", "slow", "same")
    assert result.table.verdict.tolist() == ["baseline", "faster", "slower", "equivalent"]
    assert result.table.speedup.tolist() == pytest.approx([1, 2, 0.8, 1], rel=0.01)
    assert result.table.runs.tolist() == [5] * 4 and result.warnings == []
    assert verdicts("old", "slow", margin="30%")["slow"] == "equivalent"
    assert perfnb.compare(result).table.equals(result.table)


def test_one_run_a_side_is_untested_however_many_steps_and_names_the_test(capsys):
    run("a", steps=5000, prefetch=False, epochs=2)
    run("b", 0.5, steps=5000, prefetch=2, epochs=2)
    row = perfnb.compare("a", "b").table.loc["b"]
    assert row.speedup == pytest.approx(2) and row.verdict == "untested" and np.isnan(row.low)
    command = "perfnb train mlp digits --batch-size 8 --epochs 2 --sweep prefetch=off,2 --repeats 5"
    assert command in capsys.readouterr().out
    run("my cell", profile=True)
    assert "perfnb compare a 'my cell'" in warned("a", "my cell")


def test_real_runs_compare_by_their_throughput():
    first, second = (jobs.train(jobs.classifier(), jobs.loader(batch_size=n)) for n in (4, 8))
    table = perfnb.compare(first, "last").table
    assert table.index.tolist() == [f"Sequential ({r.id})" for r in (first, second)]
    assert table.speedup.iloc[1] == pytest.approx(second.throughput / first.throughput)


def test_a_sweep_is_paired_by_round_and_compared_per_sample():
    sides = {"small": [], "large": [], "broken": []}
    for turn, drift in enumerate([1, 2, 4, 8]):
        trial = {"group": "g", "round": turn}
        large = "failed" if turn == 1 else "finished"
        sides["small"].append(run("small", drift, trial=trial))
        sides["large"].append(run("large", 3 * drift, batch=32, status=large, trial=trial))
        sides["broken"].append(run("broken", status="failed", steps=0, trial=trial))
    for result in (perfnb.compare(*sides.values()), perfnb.compare(*sides)):
        assert result.table.verdict.tolist() == ["baseline", "faster", "failed"]
        assert result.table.loc["large"].tolist()[:4] == pytest.approx([4 / 3] * 3 + [3])
        assert result.warnings[0] == "large: left out 1 of 4 runs (failed). ValueError: mine"
    _, before, after = zip(
        *differences.waterfall(result._source, result._source.others[0]).phases, strict=True
    )
    assert sum(before) / sum(after) == pytest.approx(4 / 3)
    assert verdicts("broken", "small") == {"broken": "failed", "small": "untested"}


def test_warnings():
    for name, options in {
        "a": {},
        "later": {},
        "elsewhere": {"environment": {"cpu": "two"}},
        "photos": {"data": "photos"},
    }.items():
        for scale in (1, 1.01, 1.02):
            run(name, scale, **options)
    assert "not interleaved" in warned("a", "later") and "different" not in warned("a", "later")
    assert "different hardware (cpu: one, two)" in warned("a", "elsewhere")
    assert "different data (data: digits, photos)" in warned("a", "photos")
    run("later", batch=64)
    assert "differ among themselves in batch_size" in warned("a", "later")
    assert "did not finish" in warned("a", run("stopped", status="interrupted").id)
    with pytest.warns(UserWarning, match="not interleaved|hardware"):
        perfnb.compare("a", "elsewhere", display=False)


@pytest.mark.parametrize(
    ("options", "said"), [({"steps": 0}, "wall time"), ({"batch": 0}, "a step")]
)
def test_runs_without_steps_or_samples_compare_by_what_they_have(options, said):
    result = perfnb.compare(run("a", 3, **options), run("b", 1, **options))
    assert result.table.speedup["b"] == pytest.approx(3) and said in result.warnings[0]


def test_a_run_is_never_on_both_sides():
    in_turns(a=1)
    assert perfnb.compare("a", "last").table.runs.tolist() == [4, 1]
    with pytest.raises(PerfnbError, match="on two sides"):
        perfnb.compare("a", "a")


def test_the_waterfall_names_the_phase_and_the_module():
    records = made_up.record("a"), made_up.record("b", 2, batch=16, waits=4)
    for record, own in zip(records, (1e-3, 6e-3), strict=True):
        module = {"type": "Linear", "own_forward": own, "own_backward": own}
        record.modules = [
            {
                **module,
                "path": "same",
                "own_forward": 0,
                "own_backward": record.config["batch_size"],
            }
        ]
        record.modules.append({**module, "path": "head"})
    study = perfnb.compare(*map(perfnb.Run, records))._source
    found = differences.waterfall(study, study.others[0])
    assert found.per == "8 samples"
    changes = {name: after - before for name, before, after in found.phases + found.modules}
    moved = {name: change for name, change in changes.items() if abs(change) > 1e-9}
    assert moved == pytest.approx({"data": 3e-3, "head (Linear)": 8e-3 / 2})
    assert [key for key, _ in differences.settings(study)] == ["batch_size"]


def test_a_long_curve_is_bounded_keeps_its_spike_and_knows_its_samples_and_time():
    record = made_up.record("long", steps=50_000)
    record.add_metric("train/loss", 77, 49_999, 1, False)
    paused = record.wall + 100  # as by validation, after the middle step
    for time, step in ((1.245 + 0.005 * 25_000, 24_999), (paused, 49_999)):
        record.gauges.append(time, step, *[1e6] * (len(GAUGE_COLUMNS) - 2))
    curves = digest(record).curves
    loss = curves["train/loss"]
    assert len(loss.value) <= POINTS and loss.extremes[1].max() == 77
    assert loss.samples == pytest.approx(8 * (loss.step + 1))
    assert loss.seconds[10] == pytest.approx(1.245 + 0.005 * (loss.step[10] + 1))
    assert curves["val/accuracy"].seconds == pytest.approx([paused])
    assert [curves[STEP_TIME].value[-1], curves[SPEED].value[-1]] == pytest.approx([5, 1600])


def test_callables_keep_their_complete_rounds_and_a_failure_has_its_own_status():
    times = {"old": [2, 2, 2, 50], "new": [1, 1, 1], "bad": [1]}
    stopped = benchmark("x", {"call": times}, status="interrupted", errors=["bad"], repeats=10)
    table = perfnb.compare(stopped.id).table
    assert table.verdict.to_dict() == {"old": "baseline", "new": "faster", "bad": "failed"}
    assert table.runs.tolist() == [3, 3, 0] and table.speedup["new"] == pytest.approx(2)


def test_two_cells_compare_by_their_rounds_until_each_has_two_runs():
    for turn in range(2):
        benchmark("x", {"call": {"x": 2 * NOISE[turn]}})
        benchmark("y", {"call": {"y": NOISE[2 + turn]}})
        result = perfnb.compare("x", "y")
        assert result.table.speedup["y"] == pytest.approx(2, rel=0.02)
        assert result.table.runs["y"] == (8, 2)[turn]
        assert ("not interleaved" in " ".join(result.warnings)) == (turn == 0)


def test_a_regression_in_two_small_cases_stands_out(capsys):
    noise = iter(NOISE)
    for name, worse in (("before", ()), ("after", (0, 1))):
        cases = {
            f"size {n}": {"f": 2**n * next(noise) * (1.2 if n in worse else 1)} for n in range(12)
        }
        benchmark(name, cases)
    result = perfnb.compare("before", "after")
    assert result.cases.query("verdict == 'slower'").case.tolist() == ["size 0", "size 1"]
    assert result.table.speedup["after"] == pytest.approx(1.2 ** (-2 / 12), rel=0.005)
    assert main(["compare", "before", "after", "--fail-if-slower", "10%"]) == 1
    assert "after in size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("candidate", "limit", "status"),
    [
        ("slow", "5%", 1),
        ("slow", "0.05", 1),
        ("slow", "25%", 0),
        ("noisy", "5%", 0),
        ("once", "5%", 0),
        ("fast", "0%", 0),
        ("broken", "5%", 2),
    ],
)
def test_only_a_proven_regression_exits_with_1(candidate, limit, status, capsys):
    in_turns(old=1, slow=1.2, fast=0.8)
    for scale in (0.8, 1.3, 2):
        run("noisy", scale)
    run("once", 3)
    run("broken", status="failed")
    assert main(["compare", "old", candidate, "--fail-if-slower", limit]) == status
    shown = capsys.readouterr()
    assert "speed-up" in shown.out and shown.err.count("\n") == bool(status)


@pytest.mark.parametrize(
    ("sides", "options", "said"),
    [
        (["a", "bb"], {}, "Did you mean 'b'"),
        (["a", []], {}, "is not a run"),
        (["a", 3], {}, "is not a run"),
        (["a", "stopped"], {}, "give its id"),
        (["a", "cell"], {}, "one kind"),
        (["cell", "pair"], {}, "no case in common"),
        (["a", "b"], {"margin": -1}, "such as '5%'"),
        (["a", "b"], {"fail_if_slower": "5"}, "such as '5%'"),
        (["a"], {"fail_if_slower": 0.05}, "nothing to check"),
        ([], {"fail_if_slower": 0.05}, "no baseline"),
        (["a", "b"], {"html": "/no/such/folder/x.html"}, "Cannot write"),
    ],
)
def test_mistakes(sides, options, said):
    run("a"), run("b"), run("stopped", status="interrupted")
    benchmark("cell", {"call": {"cell": [1, 1]}})
    benchmark("pair", {"call": {"f": [1, 1], "g": [1, 1]}})
    with pytest.raises(PerfnbError, match=said):
        perfnb.compare(*sides, **options)


def test_the_magic_takes_objects_and_commas_and_no_names_mean_the_newest(shell):
    with pytest.raises(PerfnbError, match="no runs"):
        perfnb.compare()
    first, second, third = run("p=1,q=2"), run("b"), run("b")
    shell.user_ns.update(first=first, rest=[second, third])
    for line in ("{first} {rest}", f"p=1,q=2 {second.id},{third.id}", ""):
        table = shell.run_line_magic("perfnb", f"compare {line}").table
        assert table.runs.to_dict() == {"p=1,q=2": 1, "b": 2}


def test_comparing_loads_no_torch_or_numba(tmp_path):
    in_turns(a=1, b=2)
    arguments = ["compare", "a", "b", "--html", str(tmp_path / "page.html")]
    code = f"import sys, perfnb.__main__ as m; assert m.main({arguments}) == 0; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "bokeh" in loaded and not {"torch", "numba", "IPython"} & loaded
