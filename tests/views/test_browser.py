"""The dashboard in real JupyterLab and Chromium, with perfnb installed from its wheel."""

import json

import pytest

import perfnb
from tests.support import mishaps
from tests.support.lab import notebook, running_lab

pytestmark = pytest.mark.browser

SETUP = """
%load_ext perfnb
import perfnb, time, torch
print(perfnb.__path__[0])
net = torch.nn.Linear(2, 3)
loader = [(torch.randn(4, 2), torch.arange(4) % 3) for _ in range(20)]
def loss(scores, y):
    time.sleep(0.02)
    return torch.nn.functional.cross_entropy(scores, y)
"""
TRAIN = "%perfnb train net loader --val loader --loss loss --epochs 500 --name '<b>x</b>'"


def assert_static_report(page):
    report = page.locator(".perfnb-report")
    report.wait_for()
    assert report.count() == 1 and page.locator(".perfnb-live").count() == 0
    assert report.locator(".perfnb-status").inner_text() == "interrupted"
    assert "<b>x</b>" in report.inner_text()
    page.wait_for_function(
        "[...document.querySelectorAll('.perfnb-report img')]"
        ".filter(image => image.naturalWidth).length == 6"
    )


def test_the_plots_move_stop_interrupts_and_the_report_stays(tmp_path, installed):
    with running_lab(tmp_path, kernel_python=installed.python) as lab:
        page = lab.page
        lab.open("live.ipynb", notebook(SETUP, TRAIN, "print('after')"))
        lab.run_all()
        for chart in ("loss", "phases"):
            mishaps.wait_for_the_plots_to_move(page, chart)
        assert perfnb.load("last").status == "running"

        page.get_by_role("button", name="Stop", exact=True).click()
        lab.wait()
        run = perfnb.load("last")
        assert run.status == "interrupted" and 0 < len(run.steps) < 10_000
        assert_static_report(page)

        saved = lab.save("live.ipynb")
        assert saved.cells[0].outputs[0].text.strip() == str(installed.package)
        assert saved.cells[2].outputs == []  # Stop also ends "Run All"
        assert len(json.dumps(saved)) < 200_000 and "widget-view" not in json.dumps(saved)
        lab.shut_down_kernel()
        saved.cells[0].source += "# no longer the notebook that was signed"
        for cell in saved.cells:
            cell.metadata.pop("trusted", None)
        lab.open("untrusted.ipynb", saved)
        assert_static_report(page)
        assert lab.errors == [] and lab.outside_requests == []
