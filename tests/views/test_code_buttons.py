"""Copying, pasting and offered cells in JupyterLab, and each output alone in a sandboxed frame."""

import html
from pathlib import Path

import pytest

from tests.support import jobs
from tests.support.lab import PANEL, notebook, running_lab

pytestmark = pytest.mark.browser

SETUP = """%load_ext perfnb
import time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 12
    def __getitem__(self, at):
        time.sleep(0.02)
        return torch.ones(4)
net, rows = torch.nn.Linear(4, 2), torch.utils.data.DataLoader(Slow())
opt = torch.optim.Adam(net.parameters())"""
LOOP = """for x in rows:
    net(x).sum().backward(); opt.step()  # "<b>" & $x$ \\(y\\)"""
# The search's timings are made up, so that it wins on a busy machine too.
TUNED = f"""import sys; sys.path.append({str(Path(__file__).parents[2])!r})
from perfnb.api import screen
from perfnb.speedups import registry, target
from tests.support.made_up import proven_tuning
code = registry.code(target.Target(variables=dict(optimizer=["opt"])), dict(fused=True))
screen.show(proven_tuning(perfnb.load("last")._record, code, "%%perfnb train --fused"))"""
WAYS = "%perfnb bench {dict(written=lambda: sum(range(999)), another_way=lambda: 0)} --repeats 3"
SWEEP = "%perfnb train mlp --steps 2 --plain --sweep batch-size=8,4 --repeats 1"
OVERFLOWING = """root => [root, ...root.querySelectorAll("div")].filter(part =>
    part.scrollWidth > part.clientWidth + 2 && getComputedStyle(part).overflowX === "visible"
    && !part.closest("[data-span], td, [data-part=charts]") && part.innerText.trim()
).map(part => part.innerText.slice(0, 40))"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buttons")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFNB_HOME", str(folder / "store"))
        with running_lab(folder) as lab:
            lab.page.set_viewport_size({"width": 1280, "height": 4500})
            cells = SETUP, f"%%perfnb profile\n{LOOP}", TUNED, WAYS, SWEEP
            lab.open("buttons.ipynb", notebook(*cells))
            lab.run_all()
            lab.wait()
            outputs = [
                output for cell in lab.save("buttons.ipynb").cells for output in cell.outputs
            ]
            assert not [output for output in outputs if output.output_type == "error"]
            lab.outputs = list(filter(None, (o.get("data", {}).get("text/html") for o in outputs)))
            yield lab
            assert lab.errors == [] and lab.outside_requests == []


def cells(lab):
    return lab.page.evaluate(f"{PANEL}.context.model.toJSON().cells")


def command(lab, name):
    lab.page.evaluate("name => jupyterapp.commands.execute(name).then(() => null)", name)


def paste_and_run_twice(lab, piece, then):
    """Return what the cell prints, which is the copied code followed by `then`."""
    piece.get_by_role("button", name="Copy", exact=True).click()
    piece.get_by_role("button", name="Copied").wait_for()
    command(lab, "notebook:insert-cell-below")
    lab.page.locator(".jp-Cell.jp-mod-active .cm-content").click()
    lab.page.keyboard.press("Control+V")
    lab.page.keyboard.insert_text(f"\n{then}")
    for _ in range(2):
        command(lab, "notebook:run-cell")
    [output] = cells(lab)[lab.page.evaluate(f"{PANEL}.content.activeCellIndex")]["outputs"]
    return "".join(output["text"]).strip()


def test_a_findings_fix_is_pasted(lab):
    piece = lab.page.locator(".perfnb-finding", has_text="waits").locator("[data-code]")
    then = "print(type(rows).__name__ == 'Prefetcher' or rows.num_workers > 0)"
    assert paste_and_run_twice(lab, piece, then) == "True"


def test_tunes_code_is_pasted(lab):
    piece = lab.page.locator(".perfnb-tuning [data-code]", has_text="param_groups")
    assert paste_and_run_twice(lab, piece, "print(opt.param_groups[0]['fused'])") == "True"


def test_the_offered_cell_is_put_below_its_report_and_not_run(lab):
    before = cells(lab)
    lab.page.evaluate(f"{PANEL}.content.activeCellIndex = 0")
    offer = lab.page.locator("[data-code]", has_text="%%perfnb tune")
    offer.get_by_role("button", name="Put the cell below").click()
    offer.get_by_role("button", name="Added").wait_for()
    after = cells(lab)
    new = after.pop(2)
    assert "".join(new["source"]) == f"%%perfnb tune --allow loading\n{LOOP}"
    assert new["execution_count"] is None and not new["outputs"]
    assert [cell["source"] for cell in after] == [cell["source"] for cell in before]


def alone(lab, output):
    """Show one output in a frame with an origin of its own, and no clipboard permission."""
    page = lab.page.context.browser.new_page()
    frame = f'<iframe sandbox="allow-scripts" width=900 height=3000 srcdoc="{html.escape(output)}">'
    page.set_content(f"<textarea></textarea>{frame}</iframe>")
    return page, page.frame_locator("iframe")


def test_alone_in_a_sandboxed_frame_the_cell_is_copied(lab):
    page, frame = alone(lab, lab.outputs[0])
    with page:
        frame.get_by_role("button", name="Copy the cell").first.click()
        frame.get_by_role("button", name="Copied").wait_for()
        page.locator("textarea").click()
        page.keyboard.press("Control+V")
        assert page.input_value("textarea") == f"%%perfnb tune --allow loading\n{LOOP}"


def test_no_text_runs_out_of_its_box(lab):
    assert len(lab.outputs) >= 4
    page, frame = alone(lab, "".join(lab.outputs))
    with page:
        frame.locator(".perfnb-comparison[data-ready]").wait_for()
        for width in (850, 380):
            page.locator("iframe").evaluate("(frame, width) => frame.width = width", width)
            body = frame.locator("body")
            jobs.eventually(lambda: body.evaluate("() => innerWidth") == width, 60)  # noqa: B023
            assert body.evaluate(OVERFLOWING) == []
