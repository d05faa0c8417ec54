"""How comparisons are shown, in text and in real JupyterLab and Chromium."""

import json
import subprocess
import sys

import pytest

import perfnb
from perfnb.views.bench import results
from perfnb.views.compare import html
from tests.support import jobs, made_up
from tests.support.lab import notebook, running_lab

NAME = "<b>x</b></script>=1+1"
PLOTTED = """async () => {
    const [bokeh] = await Promise.all(perfnbBokeh.values());
    const lines = bokeh.documents.at(-3).get_model_by_name("lines").data;
    return lines.y.map((values) => values.at(-1));
}"""
FIRST_POINTS_ON_A_LOG_SCALE = """async () => {
    const [bokeh] = await Promise.all(perfnbBokeh.values());
    const { x, y } = bokeh.documents.at(-2).get_model_by_name("lines").data;
    return x.map((along, at) => [...along.slice(0, 2), ...y[at].slice(0, 2)]);
}"""


def test_a_benchmark_leaves_out_the_columns_that_do_not_apply(capsys):
    times = {"old": [2e-7, 2e-7], NAME: [1e-7, 1e-7], "bad": []}
    record = made_up.benchmark("calls", {"call": times}, errors=["bad"])._record
    perfnb.show("calls")
    for shown in (capsys.readouterr().out, results.html(record)):
        assert all(word in shown for word in ("200 ns", "2.00×", "faster", "ValueError: mine"))
        assert not any(word in shown for word in ("bandwidth", "copy", "nan"))
    assert NAME not in results.html(record)
    perfnb.show(made_up.benchmark("cell", {"call": {"cell": [1, 1]}}))
    assert "speed-up" not in capsys.readouterr().out


def test_overhead_is_shown_as_a_cost(capsys):
    times = {"bare": [1, 1, 1], "profiled": [1.0121, 1.0122, 1.0123]}
    perfnb.show(made_up.benchmark("overhead", {"200 µs step": times}, suite="overhead"))
    assert "1.012×  1.012 to 1.012  equivalent" in capsys.readouterr().out


def test_the_store_is_listed_without_pandas(home):
    made_up.run(NAME), made_up.run("empty", steps=0)
    (home / made_up.run("damaged").id / "run.json").write_text("{")
    code = "import sys, perfnb.views.listing as view; view.print_store(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    _, empty, whole, loaded = done.stdout.splitlines()
    assert NAME in whole and "1,600/s" in whole and empty.split()[-2:] == ["–", "–"]
    assert "is damaged" in done.stderr and "pandas" not in loaded.split()


def test_users_text_stays_text(capsys):
    runs = made_up.run(NAME, data=NAME), made_up.run("[red]b", model=NAME, status="failed")
    page = html.page(perfnb.compare(*runs))
    assert "<b>x</b>" not in page and page.count("</script>") == 1 and "&lt;b&gt;x" in page
    assert f"[red]b against {NAME}" in capsys.readouterr().out


def test_the_whole_run_shows_what_the_speed_up_leaves_out(shell, capsys):
    slow = made_up.record("slow", prefetch=2)
    slow.seconds["validation"] = 90
    result = perfnb.compare(made_up.run("quick", prefetch=False), perfnb.Run(slow))
    assert result.table.speedup["slow"] == pytest.approx(1)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"wall time 1.4 s 1 min 31 s", "validation 0 1 min 30 s", "prefetch off 2"} < set(rows)
    assert ">%perfnb train mlp" in html.bundle(result)["text/html"]
    assert ">perfnb train mlp" in html.page(result)


def change_the_metric(page, expected):
    """The plot's data and its pixels both follow the menu."""
    view = page.locator(".perfnb-comparison[data-ready]")
    canvas = view.locator(".perfnb-metric canvas").first

    def picture():
        page.wait_for_timeout(100)
        return canvas.evaluate("canvas => canvas.toDataURL()")

    view.get_by_label("Metric").select_option("train/loss")
    assert page.evaluate(PLOTTED) == pytest.approx([1 / 21] * len(expected))
    before = picture()
    view.get_by_label("Metric").select_option("step time, ms")
    assert page.evaluate(PLOTTED) == pytest.approx(expected)
    jobs.eventually(lambda: picture() != before, 30)


@pytest.mark.browser
def test_pick_runs_change_the_metric_and_reopen_with_no_kernel(tmp_path):
    odd = made_up.run(NAME, 4)
    made_up.run("old", 2), made_up.run("new", 1)
    with running_lab(tmp_path) as lab:
        page = lab.page
        lab.open("pick.ipynb", notebook("%load_ext perfnb", "%perfnb compare"))
        lab.run_all()
        lab.wait()
        view, table = page.locator(".perfnb-comparison"), page.locator(".perfnb-picker")
        view.get_by_text("new against old").wait_for()
        change_the_metric(page, [10, 5])

        table.get_by_label("Filter").fill("=1+1")
        assert table.get_by_role("radio").count() == 1
        table.get_by_label(f"Baseline {odd.id}").check()
        view.get_by_text(f"old and new against {NAME}").wait_for()
        change_the_metric(page, [20, 10, 5])
        assert "4.00×" in view.inner_text() and view.count() == 1

        view.get_by_label("X axis").select_option("samples")
        view.get_by_label("smoothing").fill("0.5")
        view.get_by_label("log scale").check()
        view.get_by_role("checkbox", name="old").uncheck()
        slowest, fastest = page.evaluate(FIRST_POINTS_ON_A_LOG_SCALE)
        assert slowest == pytest.approx([8, 16, 1000, (0.5 * 1000 + 20) / 1.5])
        assert fastest == pytest.approx([8, 16, 250, (0.5 * 250 + 5) / 1.5])

        saved = lab.save("pick.ipynb")
        assert len(json.dumps(saved)) < 1_000_000 and "widget-view" not in json.dumps(saved)
        lab.shut_down_kernel()
        lab.open_without_kernel("pick.ipynb")
        change_the_metric(page, [20, 10, 5])
        view.get_by_label("Baseline").select_option(label="new")
        assert "0.25×" in view.inner_text()
        assert page.get_by_text("table of runs is inactive").is_visible() and table.count() == 0

        with page.expect_download() as download:
            view.get_by_role("button", name="Save as HTML").click()
        download.value.save_as(tmp_path / "saved.html")

        saved.cells[0].source += "\n# no longer the notebook that was signed"
        for cell in saved.cells:
            cell.metadata.pop("trusted", None)
        lab.open_without_kernel("untrusted.ipynb", saved)
        view.locator("img").first.wait_for()
        assert all(part in view.inner_text() for part in (NAME, "4.00×", "untested"))
        assert view.locator("select").count() == 0

        perfnb.compare("old", "new", html=tmp_path / "written.html")
        page.goto((tmp_path / "written.html").as_uri())
        change_the_metric(page, [10, 5])
        page.goto((tmp_path / "saved.html").as_uri())
        page.locator("[data-ready]").wait_for()
        assert page.evaluate(PLOTTED) == pytest.approx([20, 10, 5]) and "0.25×" in view.inner_text()
        assert lab.errors == [] and lab.outside_requests == []
