"""The dashboard in a real kernel, without a browser."""

import json

from nbclient import NotebookClient
from nbconvert import HTMLExporter

from tests.support.lab import notebook

SETUP = """
%load_ext perfnb
import perfnb, torch
net = torch.nn.Linear(2, 3)
loader = [(torch.randn(4, 2), torch.arange(4) % 3) for _ in range(8)]
def fail(model, batch): raise ValueError("mine")
"""

CENSUS = """
import gc, json, signal, threading
def census():
    gc.collect()
    hooks = torch.nn.modules.module
    return {
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "comms": len(get_ipython().kernel.comm_manager.comms),
        "session": list(vars(get_ipython().kernel.session)),
        "hooks": [len(net._forward_hooks), len(hooks._global_forward_pre_hooks), len(gc.callbacks)],
        "events": {name: len(found) for name, found in get_ipython().events.callbacks.items()},
        "interrupt": repr(signal.getsignal(signal.SIGINT)),
        "objects": sum(
            str(type(o).__module__).startswith(("perfnb", "bokeh", "anywidget", "ipywidgets"))
            for o in gc.get_objects()
        ),
    }
def rerun(count):
    for turn in range(count):
        step = [None, None, fail][turn % 3]
        try:
            perfnb.train(net, loader, prefetch=[2, "auto"][turn % 2], step=step)
        except ValueError:
            pass
"""


def execute(content, folder):
    return NotebookClient(content, timeout=240, resources={"metadata": {"path": folder}}).execute()


def reports(cell):
    return sum(
        "perfnb-report" in output.get("data", {}).get("text/html", "") for output in cell.outputs
    )


def test_a_run_is_displayed_once_and_survives_nbconvert(tmp_path):
    expected = {
        "%perfnb train net loader": 1,
        "run = %perfnb train net loader": 1,
        "run": 1,
        "perfnb.train(net, loader)": 1,
        "%perfnb show last": 1,
        "perfnb.load('last')": 1,
        "display(perfnb.train(net, loader))": 2,
        "quiet = perfnb.train(net, loader, display=False)": 0,
    }
    done = execute(notebook(SETUP, *expected), tmp_path)
    assert {cell.source: reports(cell) for cell in done.cells[1:]} == expected
    shown = [[o for o in cell.outputs if o.data != {"text/plain": ""}] for cell in done.cells[1:]]
    assert list(map(len, shown)) == list(expected.values())
    page, _ = HTMLExporter().from_notebook_node(done)
    assert page.count('class="perfnb-report') == 8 and "widget-view+json" not in json.dumps(
        done.cells
    )


def test_thirty_reruns_leak_nothing(tmp_path):
    check = "before = census(); rerun(30); after = census()"
    done = execute(
        notebook(SETUP, CENSUS, "rerun(3)", check, "print(json.dumps([before, after]))"), tmp_path
    )
    before, after = json.loads(done.cells[-1].outputs[0].text)
    assert reports(done.cells[-2]) == 30 and before == after
