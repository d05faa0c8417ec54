"""The views in Notebook 6 with ipywidgets 7. Only `make test-colab` collects this file."""

import json

import ipywidgets
import pytest

import perfnb
from tests.support import mishaps
from tests.support.lab import Classic, notebook, running_lab

pytestmark = pytest.mark.browser

JOB = """
from torch.utils.data import DataLoader, TensorDataset
loader = DataLoader(TensorDataset(torch.randn(64, 2), torch.arange(64) % 3), 4)
"""
LOOP = """
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
"""


@pytest.fixture
def lab(tmp_path):
    assert ipywidgets.__version__.startswith("7.")
    with running_lab(tmp_path, front_end=Classic) as lab:
        yield lab
        assert lab.errors == [] and lab.outside_requests == []


def test_the_magics_leave_their_views_and_no_widget(lab):
    reports = [
        "%perfnb train net loader --val loader --name first",
        "%perfnb train mlp --steps 20",
        "%%perfnb profile" + LOOP,
        "%%perfnb train" + LOOP,
        "%perfnb show first",
    ]
    others = ["%%perfnb tune" + LOOP, "%perfnb runs", "%perfnb compare first mlp"]
    lab.open("magics.ipynb", notebook(mishaps.SETUP + JOB, *reports, *others))
    lab.run_all()
    lab.wait(240)
    cells = lab.save("magics.ipynb").cells
    assert [o for cell in cells for o in cell.outputs if o.output_type == "error"] == []
    assert all(cell.execution_count for cell in cells)
    assert json.dumps(cells).count("widget-view") == 0
    assert lab.page.locator(".perfnb-report").count() == len(reports)
    assert lab.page.locator(".perfnb-live").count() == 0
    lab.page.locator(".perfnb-comparison[data-ready] canvas").first.wait_for()


def test_the_plots_move_and_stop_leaves_a_report(lab):
    mishaps.start_a_loop_that_clears_its_output(lab, "live.ipynb")
    mishaps.stop_button(lab.page).click()
    lab.page.locator(".perfnb-report .perfnb-status", has_text="interrupted").wait_for()
    assert lab.page.locator(".perfnb-live").count() == 0

    lab.run_all()
    mishaps.wait_for_status(lab.page, "running")
    mishaps.check_a_restart_ends_the_run(lab)


def test_a_reloaded_page_names_the_run(lab):
    mishaps.start_a_loop_that_clears_its_output(lab, "live.ipynb")
    lab.reload()
    lab.page.get_by_text(f"perfnb.show({perfnb.load('last').id!r})").wait_for()


def test_the_picker_is_inactive_after_a_reload_or_a_restart(lab):
    mishaps.check_the_picker(lab)
