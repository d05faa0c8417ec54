"""Each output alone in a sandboxed frame, which has no network, storage or other output."""

import html

import pytest
from nbclient import NotebookClient

from tests.support import made_up
from tests.support.lab import chromium, notebook

pytestmark = pytest.mark.browser

PROFILE = """%%perfnb profile
for step in range(30):
    optimizer.zero_grad()
    net(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
"""
SETUP = """
%load_ext perfnb
import torch
net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 3))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
"""
# As in VS Code: the markup is inserted, and then a copy of each script runs somewhere else.
SHOW_HTML = """(text) => {
    document.body.innerHTML = text;
    for (const script of [...document.body.querySelectorAll("script")]) {
        const copy = Object.assign(document.createElement("script"), { text: script.text });
        document.head.appendChild(copy).remove();
    }
}"""
# As in Colab: a widget starts only when it is displayed, and its manager has no kernel.
SHOW_WIDGET = """async ({ state, buffers = [] }) => {
    for (const { path, data } of buffers) {
        state[path[0]] = new DataView(Uint8Array.from(atob(data), (c) => c.charCodeAt(0)).buffer);
    }
    const send = (message) => (globalThis.sent = message);
    const model = { get: (name) => state[name], on() {}, send, widget_manager: {} };
    const code = await import(`data:text/javascript,${encodeURIComponent(state._esm)}`);
    const el = document.createElement("div");
    code.default.initialize({ model });
    code.default.render({ model, el });
    document.body.append(el);
}"""


def test_every_output_works_alone(tmp_path):
    first = made_up.run("first", 4)
    made_up.run("old", 2), made_up.run("new", 1)
    cells = notebook(SETUP, "%perfnb compare", PROFILE)
    done = NotebookClient(cells, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    comparison, report = (cell.outputs[-1].data["text/html"] for cell in done.cells[1:])
    models = done.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"].values()
    table, dashboard = (model for model in models if "_esm" in model["state"])

    with chromium() as browser:
        page, errors = browser.new_page(), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))

        def alone(show, output):
            inside = html.escape("<!doctype html><body>")
            page.set_content(
                f'<iframe sandbox="allow-scripts" width="1100" height="700" srcdoc="{inside}">'
            )
            frame = page.frames[1]
            frame.evaluate(show, output)
            return frame

        frame = alone(SHOW_HTML, comparison)
        frame.locator(".perfnb-comparison[data-ready] canvas").first.wait_for()
        frame.get_by_label("Baseline").select_option(label="new")
        frame.get_by_text("old against new").wait_for()

        frame = alone(SHOW_HTML, report)
        frame.wait_for_function("document.querySelector('.perfnb-explorer').perfnbReady")

        frame = alone(SHOW_WIDGET, dashboard)
        frame.locator('[data-chart="phases"] canvas').first.wait_for()
        assert frame.locator(".perfnb-status").inner_text() == "finished"

        frame = alone(SHOW_WIDGET, table)
        frame.get_by_label(f"Baseline {first.id}").check()
        assert frame.wait_for_function("globalThis.sent").json_value()["sides"][0] == [first.id]
        assert errors == []
