"""A verdict says so when the work or the loss differs, and only then."""

import numpy as np
import pytest

import perfnb
from perfnb.analysis.compare import same_training
from perfnb.analysis.compare.run_summary import summarize
from perfnb.views.compare import html
from tests.support.made_up import record, run


def falling(step):
    return 0.2 + 2 * np.exp(-step / 60)


def compared(old, new, runs=3):
    """The second is twice as fast."""
    for turn in range(runs):
        for name, scale, options in (("old", 2, old), ("new", 1, new)):
            run(name, scale + turn / 100, **{"steps": 300, "curve": falling, **options})
    return perfnb.compare("old", "new")


def lengths(first, mean, **more):
    return {"input_shape": [first], "input_size": mean, **more}


@pytest.mark.parametrize(
    ("old", "new", "figures"),
    [
        ({"parameters": 27_000}, {"parameters": 26_999}, "26,999 parameters against 27,000"),
        ({"input_shape": [3, 224, 224]}, {"input_shape": [3, 64, 64]}, "3×64×64 against 3×224×224"),
        ({"input_shape": [64]}, lengths(32, 32.0), "shape 32 against 64"),
        (lengths(90, 101.5), lengths(90, 60.5), "60 input elements a sample against 102"),
        (lengths(9, 10.5), lengths(90, 900.5, batch=16), "900 input elements a sample against 10"),
        ({}, {"steps": 1}, "8 samples against 2,400"),
        ({"batch": 0, "batch_size": 64}, {"batch": 0, "batch_size": 8}, "8 samples a step against"),
    ],
)
def test_different_work(old, new, figures):
    result = compared(old, new)
    assert result.table.verdict["new"] == "faster, different work"
    assert figures in result.warnings[0] and result.winner == "old"


@pytest.mark.parametrize(
    ("old", "new", "label"),
    [
        (falling, lambda s: s * np.nan, "NaN loss"),
        (falling, lambda s: np.where(s > 250, np.inf, falling(s)), "NaN loss"),
        (lambda s: s * np.nan, falling, "NaN in baseline"),
        (falling, lambda s: 2.2 + 0 * s, "worse loss"),
        (falling, lambda s: falling(s / 10), "worse loss"),
        (falling, lambda s: 1.5**s * (1.1 + np.sin(s)), "worse loss"),
        (lambda s: falling(s) - 5, lambda s: -2.8 + 0 * s, "worse loss"),
        (lambda s: falling(s) - 1, lambda s: falling(s / 10) - 1, "worse loss"),
        (lambda s: 100 / (1 + s) ** 2, lambda s: 1 + 100 / (1 + s) ** 2, "worse loss"),
        (falling, lambda s: 0 * s, "lower loss"),
    ],
)
def test_a_different_loss(old, new, label):
    assert compared({"curve": old}, {"curve": new}).table.verdict["new"] == f"faster, {label}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"parameters": 5, "input_shape": [8], "input_size": 8}),
        (lengths(90, 101.5), lengths(120, 99.5)),
        (lengths(90, 101.5), lengths(190, 160.5, batch=64)),
        ({}, {"steps": 40}),
        ({"steps": 40}, {}),
        ({}, {"batch": 64, "steps": 38}),
        ({"batch": 64, "steps": 38, "waits": 100}, {"curve": lambda s: falling(s / 8)}),
        ({}, {"curve": lambda s: falling(0.9 * s)}),
        ({}, {"curve": lambda s: np.where(s % 70 == 10, np.nan, falling(s))}),
        ({"curve": lambda s: 0.9**s}, {"curve": lambda s: 0.9**s + 1e-6}),
        ({"curve": lambda s: falling(s) - 0.22}, {"curve": lambda s: falling(s) - 0.24}),
    ],
)
def test_the_same_job_is_simply_faster(old, new):
    result = compared(old, new)
    assert result.table.verdict["new"] == "faster" and result.winner == "new"


@pytest.mark.parametrize("runs", [2, 3, 5])
@pytest.mark.parametrize(("level", "by_seed", "by_step"), [(0, 0.2, 0.05), (-0.2, 0, 1)])
def test_unseeded_repeats_rarely_raise_an_alarm(runs, level, by_seed, by_step):
    generator = np.random.default_rng(0)

    def curve(step):
        noise = generator.normal(0, by_step, len(step))
        return level + falling(step) * generator.lognormal(0, by_seed) + noise

    pool = [summarize(record("job", steps=300, curve=curve)) for _ in range(60)]
    drawn = (list(generator.choice(pool, 2 * runs, replace=False)) for _ in range(100))
    alarms = [same_training.caveats("a", both[:runs], "b", both[runs:], "sample") for both in drawn]
    assert sum(map(bool, alarms)) <= 1


def test_every_view_and_every_choice_of_baseline_has_the_caveat(capsys):
    result = compared({}, {"curve": lambda s: 2.2 + 0 * s})
    assert "faster, worse loss" in capsys.readouterr().out
    assert "2.2 against 0.2" in result.warnings[0] and "first 291 steps" in result.warnings[0]
    page = html.page(result)
    assert ">faster, worse loss<" in page and ">faster<" not in page
    study = result._source
    assert study.against(study.others[0]).verdicts["old"].verdict == "slower, lower loss"


def swept(**values):
    for turn, drift in enumerate([1, 1.5, 1.2]):
        for at, (name, (scale, options)) in enumerate(values.items()):
            options = {"steps": 300, "curve": falling, **options}
            wobble = 1 + 0.01 * ((turn + at) % 3)
            run(name, scale * drift * wobble, trial={"group": "g", "round": turn}, **options)
    return perfnb.compare(*values)


STUCK, NAN = {"curve": lambda s: 2.2 + 0 * s}, {"curve": lambda s: s * np.nan}


@pytest.mark.parametrize(
    ("values", "winner", "said"),
    [
        ({"a": (4, {}), "b": (1, {}), "c": (2, {})}, "b", "Winner: b, at 4.00× the baseline's"),
        ({"a": (1, {}), "b": (2, {})}, "a", "Winner: a, the baseline."),
        ({"a": (4, {}), "b": (1, {}), "c": (1.001, {})}, "b", "It is not shown to beat c."),
        ({"a": (1.001, {}), "b": (1, {})}, None, "No clear winner: b led"),
        ({"a": (4, {}), "b": (1, STUCK), "c": (2, {})}, "c", "b was quicker, but its loss is"),
        ({"a": (1, STUCK), "b": (2, {})}, "b", "much worse than that of b"),
        ({"a": (1, NAN), "b": (4, {}), "c": (2, {})}, "c", "so the baseline is b"),
        ({"a": (1, {"status": "failed"}), "b": (4, {}), "c": (2, {})}, "c", "the baseline is b"),
        ({"a": (1, NAN), "b": (2, NAN)}, None, "No winner"),
    ],
)
def test_a_sweep_names_its_winner(values, winner, said, capsys):
    result = swept(**values)
    assert result.winner == winner and said in capsys.readouterr().out
    assert said.replace("'", "&#x27;") in html.page(result)
