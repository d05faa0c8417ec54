import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from perfnb.records.record import Record
from perfnb.records.rows import Rows
from perfnb.views import units
from perfnb.views.charts import ChartData
from perfnb.views.live.snapshot import Snapshots
from perfnb.views.report import html
from perfnb.views.report.text import as_text
from tests.support import jobs
from tests.support.records import long_record


def images(page):
    found = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [ElementTree.fromstring(base64.b64decode(image)) for image in found]


def test_a_refresh_reads_and_sends_no_more_at_a_million_steps_than_at_a_thousand(monkeypatch):
    read, costs = Rows.read, []

    def counting(rows, *span):
        found = read(rows, *span)
        costs[-1][0] += len(found[rows.columns[0]])
        return found

    for steps in (1000, 10**6):
        record, snapshots = long_record(steps), Snapshots()
        snapshots.take(record)
        record.add_step(1, 8, *[0.001] * 5)
        costs.append([0, 0])
        with monkeypatch.context() as patch:
            patch.setattr(Rows, "read", counting)
            costs[-1][1] = len(snapshots.take(record))
    assert costs[1][0] == costs[0][0] < 100
    assert costs[1][1] < 1.5 * costs[0][1] < 60_000


def test_charts_show_the_recorded_values_and_keep_a_spike():
    series = ChartData().series(long_record(100_000))
    assert series["train/loss"][1].max() == 50
    assert series["speed"][1] == pytest.approx(1600) and series["waiting"][1] == pytest.approx(20)
    assert series["phase/forward"][1] == pytest.approx(2) and series["phase/other"][
        1
    ] == pytest.approx(5)


def test_the_report_is_self_contained_and_keeps_text_as_text():
    run = jobs.train(
        jobs.classifier(), jobs.loader(), val=jobs.loader(), epochs=2, name="<b>x</b> $y$"
    )
    page = html.render(run._record)
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x" not in page and "$y$" not in page
    assert not re.search("<script [^>]*src|<style|https?:", page) and len(images(page)) == 6
    assert units.metric("accuracy", run.best.value["val/accuracy"]) in page
    assert "<b>x</b> $y$: finished" in as_text(run._record)


@pytest.mark.parametrize(
    "values", [[], [np.nan], [0.0], [np.inf, 1.0], [-3.0, -1e-9], [1e38, 1e-30]]
)
def test_odd_values_still_draw(values):
    record = Record("odd", status="failed", error="<oops>")
    for step, value in enumerate(values):
        record.add_step(1, 1, *[0.0] * 5)
        for whole_phase in (False, True):
            record.add_metric("train/loss", value, step, 1, whole_phase)
    page = html.render(record)
    assert "&lt;oops&gt;" in page and b"NaN" not in Snapshots().take(record)
    assert all(b"nan" not in ElementTree.tostring(image) for image in images(page))


def test_an_accuracy_in_percent_is_shown_as_logged():
    record = Record("percent", status="finished")
    for step, value in enumerate([55.0, 0.8]):
        record.add_step(step + 1, 1, *[0.001] * 5)
        record.add_metric("val/accuracy", value, step, step + 1, True)
    assert re.search(r"val accuracy +0.8 +best 55,", as_text(record))
    assert "0.8, best 55 in" in html.render(record)
    series = ChartData().series(record)
    assert series["val/accuracy"][1].tolist() == [55, 0.8] and series["best/accuracy"][1] == 55


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (2e-5, "20 µs"),
        (0.0123, "12.3 ms"),
        (0.9999, "1.0 s"),
        (59.99, "1 min 0 s"),
        (7300, "2 h 1 min"),
    ],
)
def test_durations(seconds, text):
    assert units.duration(seconds) == text
