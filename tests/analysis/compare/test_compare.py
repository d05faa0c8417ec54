"""`compare`, on stored runs whose times are known."""

import itertools
import shlex
import subprocess
import sys

import numpy as np
import pytest

import perfnb
from perfnb import PerfnbError
from perfnb.__main__ import main
from perfnb.analysis.compare import differences
from perfnb.analysis.compare.curves import POINTS, SPEED, STEP_TIME
from perfnb.analysis.compare.run_summary import PERCENTS, summarize
from perfnb.records.record import GAUGE_COLUMNS, STEP_PHASES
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
    assert result.table.runs.tolist() == [5] * 4
    assert result.warnings == ["fast: left out 1 of 6 runs (failed). ValueError: mine"]
    assert verdicts("old", "slow", margin="30%")["slow"] == "equivalent"
    assert perfnb.compare(result).table.equals(result.table)


def test_one_run_a_side_is_untested_however_many_steps_and_names_the_test(capsys):
    run("a", steps=5000, prefetch=False, epochs=2)
    run("b", 0.5, steps=5000, prefetch=2, epochs=2)
    row = perfnb.compare("a", "b").table.loc["b"]
    assert row.speedup == pytest.approx(2) and row.verdict == "untested" and np.isnan(row.low)
    command = "perfnb train mlp digits --epochs 2 --batch-size 8 --sweep prefetch=off,2 --repeats 5"
    assert command in capsys.readouterr().out
    run("my cell", profile=True)
    assert "perfnb compare a 'my cell'" in warned("a", "my cell")


def test_the_named_test_runs_and_gives_a_verdict():
    for name, plain in (("stock", True), ("mine", False)):
        perfnb.train("mlp", steps=3, optimizer="sgd", plain=plain, name=name, display=False)
    command = warned("stock", "mine").split("`")[1]
    assert command == (
        "perfnb train mlp digits --steps 3 --optimizer sgd --sweep plain=on,off --repeats 5"
    )
    run("a", batch=32), run("b", batch=64)
    words = shlex.split(warned("a", "b").split("`")[1])
    assert main([*words[1:-1], "2", "--steps", "3", "--plain"]) == 0
    table = perfnb.compare().table
    assert table.runs.to_dict() == {"batch_size=32": 2, "batch_size=64": 2}
    assert table.verdict.iloc[1] != "untested"


def test_no_sweep_is_named_for_a_change_that_it_could_not_repeat():
    run("a", prefetch=False, environment={"git_commit": "1"})
    run("b", prefetch=2, environment={"git_commit": "2"})
    assert "`perfnb compare a b`" in warned("a", "b")
    own = {"model": "Net", "data": "Photos", "step": "f", "optimizer": "LBFGS"}
    run("c", batch=4, **own), run("d", batch=8, **own)
    assert "MODEL DATASET --optimizer OPTIMIZER --step STEP --sweep batch-size=4,8" in warned(*"cd")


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
    assert verdicts("broken", "small") == {"small": "baseline", "broken": "failed"}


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
    run("photos", data="photos", environment={"git_commit": "other"})
    assert "differ among themselves in git_commit" in warned("a", "photos")
    assert "did not finish" in warned("a", run("stopped", status="interrupted").id)
    with pytest.warns(UserWarning, match="not interleaved|hardware"):
        perfnb.compare("a", "elsewhere", display=False)


def test_two_loaders_of_one_class_are_told_apart_by_their_epochs():
    own = {"data": "DataLoader", "epochs": 1}
    run("a", steps=30, **own), run("small", steps=10, **own)
    run("dropped", steps=7, batch=32, **own), run("cut", steps=3, **own | {"epochs": None})
    assert "different data (samples in an epoch: 80, 240)" in warned("a", "small")
    assert "different data" not in warned("a", "dropped", "cut")
    run("profiled", steps=30, profile=True, **own | {"data": "TensorDataset"})
    assert "different data" not in warned("a", "profiled")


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


def waterfall(*records):
    study = perfnb.compare(*map(perfnb.Run, records))._source
    return differences.waterfall(study, study.others[0])


def test_the_waterfall_names_the_phase_and_the_module():
    before, after = made_up.record("a"), made_up.record("b", 2, batch=16, waits=4)
    before.modules = made_up.modules("net", 1, same=8, head=2)
    after.modules = made_up.modules("renamed", 2, same=16, head=12, added=3)
    found = waterfall(before, after)
    assert found.per == "8 samples" and found.total == pytest.approx(("all", 5e-3, 8e-3))
    changes = {name: 1e3 * (new - old) for name, old, new in found.phases + found.modules}
    moved = {name: change for name, change in changes.items() if abs(change) > 1e-9}
    assert moved == pytest.approx({"data": 3, "head (Linear)": 4, "added (Linear)": 1.5})


def test_fused_layers_count_with_their_parent_on_both_sides():
    stock, fused = made_up.record("stock"), made_up.record("fused")
    stock.modules = made_up.modules("net", 1, a=20, b=30, c=9, head=2)
    fused.modules = made_up.modules("net", 25, head=2)
    label = "model (Sequential) with 3 modules, a to c"
    for records, times in (((stock, fused), (0.06, 0.025)), ((fused, stock), (0.025, 0.06))):
        whole, head = waterfall(*records).modules
        assert whole == pytest.approx((label, *times))
        assert head == pytest.approx(("head (Linear)", 2e-3, 2e-3))


def test_only_what_differs_is_listed():
    study = perfnb.compare(run("a"), run("b", batch=16, environment={"threads": 4}))._source
    assert differences.settings(study) == [("batch_size", [[8], [16]]), ("threads", [[2], [4]])]


def test_a_digest_has_the_statistics_of_the_steady_steps():
    record = made_up.record("noisy", steps=0)
    for at, phases in enumerate(np.random.default_rng(0).lognormal(-7, 1, (9000, 5)).tolist()):
        record.add_step(1 + at // 8500, 8, *phases)
    record.sampled = [5, 77]
    found, unsteady = summarize(record), record.unsteady_steps()
    steady = {name: np.delete(values, unsteady) for name, values in record.steps.read().items()}
    assert found.phases["step"] == pytest.approx({p: steady[p].mean() for p in STEP_PHASES})
    assert found.step_times == pytest.approx(np.percentile(steady["wall"], PERCENTS))
    assert found.seconds["step"] == pytest.approx(steady["wall"].mean())
    assert found.epoch_samples == 8 * 8500


def test_a_long_curve_is_bounded_keeps_its_spike_and_knows_its_samples_and_time():
    record = made_up.record("long", steps=50_000)
    record.add_metric("train/loss", 77, 49_999, 1, False)
    paused = record.wall + 100  # as by validation, after the middle step
    for time, step in ((1.245 + 0.005 * 25_000, 24_999), (paused, 49_999)):
        record.gauges.append(time, step, *[1e6] * (len(GAUGE_COLUMNS) - 2))
    curves = summarize(record).curves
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


def test_a_benchmark_is_one_sample_however_many_rounds():
    for turn, word in enumerate(["untested", "faster"]):
        benchmark("x", {"call": {"x": 2 * NOISE[turn]}})
        benchmark("y", {"call": {"y": NOISE[2 + turn]}})
        result = perfnb.compare("x", "y")
        assert result.table.speedup["y"] == pytest.approx(2, rel=0.02)
        assert result.table.loc["y", ["runs", "verdict"]].tolist() == [turn + 1, word]
        assert ("one dict of callables for perfnb.bench" in " ".join(result.warnings)) == (
            turn == 0
        )
    newest = benchmark("x", {"call": {"x": NOISE[4]}})
    assert perfnb.compare("x").table.speedup[f"x ({newest.id})"] == pytest.approx(2, rel=0.02)


def test_a_regression_in_two_small_cases_stands_out(capsys):
    generator = np.random.default_rng(0)

    def take_turns():
        for name, worse in (("before", ()), ("after", (0, 1))):
            times = generator.lognormal(0, 0.01, (12, 8))
            times[list(worse)] *= 1.2
            benchmark(name, {f"size {n}": {"f": 2**n * times[n]} for n in range(12)})

    take_turns()
    assert main(["compare", "before", "after", "--fail-if-slower", "10%"]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert [line[:6] for line in lines if "looks slower" in line] == ["size 0", "size 1"]
    take_turns(), take_turns()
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
        ("noisy", "5%", 2),
        ("once", "5%", 2),
        ("fast", "0%", 0),
        ("broken", "5%", 2),
    ],
)
def test_a_proven_regression_exits_with_1_and_only_a_proven_pass_with_0(
    candidate, limit, status, capsys
):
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
        (["a", "bx"], {}, "Did you mean 'b'"),  # no hex, or it could start an id
        (["a", []], {}, "is not a run"),
        (["a", 3], {}, "is not a run"),
        (["a", "stopped"], {}, "give its id"),
        (["a", "cell"], {}, "one kind"),
        (["cell", "pair"], {}, "no case in common"),
        (["a", "b"], {"margin": -1}, "such as '5%'"),
        (["a", "b"], {"fail_if_slower": "5"}, "such as '5%'"),
        (["a"], {"fail_if_slower": 0.05}, "nothing to check"),
        ([], {"fail_if_slower": 0.05}, "no baseline"),
        (["a", "b"], {"html": f"{__file__}/x.html"}, "is a file"),
        (["a", "b"], {"html": 3}, "give a path"),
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


def test_no_names_after_a_sweep_mean_all_of_that_sweep():
    for group in ("earlier", "newest"):
        for turn, name in itertools.product((1, 2), "cab"):
            run(name, trial={"group": group, "round": turn})
    assert list(perfnb.compare().table.runs.items()) == [("a", 2), ("b", 2), ("c", 2)]


def test_the_page_replaces_only_its_own_file_and_its_path_is_printed(tmp_path, capsys):
    run("a"), run("b")
    page, script = tmp_path / "page.html", tmp_path / "train.py"
    script.write_text("mine")
    for _ in range(2):
        assert main(["compare", "a", "b", "--html", str(page)]) == 0
        assert f"Wrote {page}" in capsys.readouterr().out
    assert main(["compare", "a", "b", "--html", str(script)]) == 2
    assert script.read_text() == "mine" and "b against a" in page.read_text()


def test_comparing_loads_no_torch_or_numba(tmp_path):
    in_turns(a=1, b=2)
    arguments = ["compare", "a", "b", "--html", str(tmp_path / "page.html")]
    code = f"import sys, perfnb.__main__ as m; assert m.main({arguments}) == 0; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "bokeh" in loaded and not {"torch", "numba", "IPython"} & loaded
