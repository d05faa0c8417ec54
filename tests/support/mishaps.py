"""Checks of the live views that hold in every front end, whatever happens to the page or kernel."""

import os
import signal

import perfnb
from tests.support import jobs, made_up
from tests.support.lab import notebook

SETUP = """
%load_ext perfnb
import itertools, os, time, torch
from IPython.display import clear_output
open("pid", "w").write(str(os.getpid()))
net = torch.nn.Linear(2, 3)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
"""
ENDLESS = """%%perfnb profile
for step in itertools.count():
    optimizer.zero_grad()
    net(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    if step % 10 == 0:
        print("at", step)
        clear_output(wait=True)
    time.sleep(0.03)
"""
INACTIVE = "The table of runs is inactive"


def stop_button(page):
    return page.get_by_role("button", name="Stop", exact=True)


def wait_for_the_plots_to_move(page, chart):
    canvas, pictures = page.locator(f'[data-chart="{chart}"] canvas').first, set()

    def three_pictures():
        pictures.add(canvas.evaluate("canvas => canvas.toDataURL()"))
        page.wait_for_timeout(200)
        return len(pictures) >= 3

    jobs.eventually(three_pictures, 90)


def wait_for_status(page, status):
    page.locator(".perfnb-live .perfnb-status", has_text=status).wait_for()


def start_a_loop_that_clears_its_output(lab, name):
    """The dashboard stays, and so does the last print, though a clear is waiting."""
    lab.open(name, notebook(SETUP, ENDLESS))
    lab.run_all()
    wait_for_the_plots_to_move(lab.page, "phases")
    seen = set()

    def saw_three_prints():
        outputs = lab.save(name).cells[1].outputs
        texts = [output.text for output in outputs if output.output_type == "stream"]
        if texts and "perfnb.show(" in str(outputs):
            seen.update(texts)
        return len(seen) >= 3 and texts

    jobs.eventually(saw_three_prints, 60)
    assert lab.page.locator(".perfnb-live").count() == 1


def check_a_restart_ends_the_run(lab):
    """The kernel is killed, as for want of memory, so it cannot end the run itself."""
    stop_button(lab.page).wait_for()
    os.kill(int((lab.root / "pid").read_text()), signal.SIGKILL)
    wait_for_status(lab.page, "ended with its kernel")
    assert stop_button(lab.page).count() == 0
    assert lab.page.get_by_text(f"perfnb.show({perfnb.load('last').id!r})").is_visible()


def check_the_picker(lab):
    """It works, is plainly inactive after a reload or a restart, and works when run again."""
    page, first = lab.page, made_up.run("first", 4)
    made_up.run("old", 2), made_up.run("new", 1)
    table, view = page.locator(".perfnb-picker"), page.locator(".perfnb-comparison[data-ready]")

    def pick():
        lab.run_all()
        view.get_by_text("new against old").wait_for()
        lab.wait()
        table.get_by_label(f"Baseline {first.id}").check()
        view.get_by_text("old and new against first").wait_for()
        assert not page.get_by_text(INACTIVE).is_visible()

    def assert_inactive():
        page.get_by_text(INACTIVE).wait_for()
        view.get_by_text("old and new against first").wait_for()
        assert table.count() == 0

    lab.open("pick.ipynb", notebook("%load_ext perfnb", "%perfnb compare"))
    pick()
    lab.save("pick.ipynb")
    lab.reload()
    lab.wait_for_widgets()
    assert_inactive()
    pick()
    lab.restart_kernel()
    assert_inactive()
