"""The diagnosis in the report, and its tables, icicle chart and timeline in Chromium."""

import pytest
import torch
from torch import nn

import perfnb
from perfnb.records.diagnosis import Finding
from perfnb.views.report import html
from perfnb.views.report.text import as_text
from tests.support import jobs
from tests.support.lab import find_browser


@pytest.fixture
def record():
    whole = nn.ModuleDict({"<i>body</i>": jobs.classifier()})
    with perfnb.profile(display=False, ops=True) as run, perfnb.section("<u>all</u>"):
        optimizer = torch.optim.SGD(whole.parameters(), 0.1)
        jobs.by_hand(whole["<i>body</i>"], jobs.loader(), optimizer, 25)
    return run._record


def test_names_and_code_stay_text(record):
    record.findings = [
        Finding("stall", "x", 0.5, "In `<img src=x>` [red]", "if a <b> c: ...", gain=2)
    ]
    page = html.render(record)
    assert not any(tag in page for tag in ("<i>", "<u>", "<img src=x", "a <b> c"))
    assert "&lt;i&gt;body&lt;/i&gt;.0" in page and "at most 2" in page
    assert all(text in as_text(record) for text in ("[red]", "if a <b> c", "<i>body</i>"))


@pytest.mark.browser
def test_it_sorts_filters_and_zooms_with_no_kernel(record):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=find_browser()).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.set_content(html.render(record))

        table = page.locator('[data-table="modules"]')
        table.get_by_text("own", exact=True).click()
        cells = table.locator("td:nth-child(6)")
        own = cells.evaluate_all("cells => cells.map(cell => +cell.dataset.value)")
        assert len(own) == 5 and own == sorted(own, reverse=True)

        rows = page.locator('[data-table="ops"] tbody tr:visible')
        before, means = rows.count(), sorted(op["mean"] for op in record.ops)
        page.locator("[data-filter] input").fill(str(means[len(means) // 2] * 1e6))
        assert 0 < rows.count() < before

        block = page.locator("[data-icicle] > div:last-child [data-span]").first
        whole = page.locator("[data-icicle]").bounding_box()["width"]
        assert block.bounding_box()["width"] < 0.9 * whole
        block.click()
        assert block.bounding_box()["width"] > 0.99 * whole

        timeline = page.locator("[data-timeline]")
        assert timeline.get_attribute("data-shown") == "0 100"
        canvas = timeline.locator("canvas")
        ends = {"source_position": {"x": 300, "y": 50}, "target_position": {"x": 600, "y": 50}}
        canvas.drag_to(canvas, **ends)
        first, last = map(int, timeline.get_attribute("data-shown").split())
        assert 0 < first < last < 100 and errors == []
