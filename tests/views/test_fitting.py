"""Legends, axes and labels show what a run has, and no more."""

import pytest

from perfnb.records.record import Record
from perfnb.views import charts, markup, units


def running(steps):
    record = Record("long", planned_steps=100_000)
    for step in range(steps):
        record.add_step(1, 8, 0, 0.01, 0, 0, 0)
        record.add_metric("train/loss", 1, step, 1, False)
    return record


def test_a_legend_names_only_the_series_that_are_drawn():
    series = charts.ChartData().series(running(5))
    loss, accuracy = (markup.legend(chart, series) for chart in charts.CHARTS[:2])
    assert "train" in loss and "val" not in loss and "train" not in accuracy


def test_the_start_of_a_long_run_is_not_squeezed_against_the_axis():
    assert [charts.x_limit(running(steps)) for steps in (10, 600, 700)] == [250, 1000, 1000]


@pytest.mark.parametrize(
    ("path", "parts"),
    [("a.b.fc", ("a.b", "fc")), ("a.layers.3.0", ("a", "layers.3.0")), ("0.1", ("", "0.1"))],
)
def test_a_modules_own_name_is_more_than_a_number(path, parts):
    assert units.split_path(path) == parts
