"""The dashboard and the picker in JupyterLab, when the page is reloaded or the kernel restarts."""

import pytest

import perfnb
from tests.support import mishaps
from tests.support.lab import running_lab

pytestmark = pytest.mark.browser


def test_the_picker_and_the_dashboard_after_a_reload_and_a_restart(tmp_path, installed):
    with running_lab(tmp_path, kernel_python=installed.python) as lab:
        page = lab.page
        mishaps.check_the_picker(lab)

        mishaps.start_a_loop_that_clears_its_output(lab, "live.ipynb")
        lab.reload()
        mishaps.wait_for_the_plots_to_move(page, "phases")
        lab.reopen("live.ipynb")
        mishaps.stop_button(page).click()
        mishaps.wait_for_status(page, "interrupted")
        assert perfnb.load("last").status == "interrupted"
        mishaps.stop_button(page).wait_for(state="hidden")

        lab.run_all()
        mishaps.wait_for_status(page, "running")
        mishaps.check_a_restart_ends_the_run(lab)
        assert lab.errors == [] and lab.outside_requests == []
