"""What the live dashboard costs, in real JupyterLab with a browser on the same machine."""

import tempfile
import time
from pathlib import Path

import psutil

import perfnb
from benchmarks.rounds import interleaved, ratios, spread
from perfnb.views.live.snapshot import Snapshots
from tests.support.lab import PANEL, Lab, find_browser, notebook, running_lab
from tests.support.records import long_record

ROUNDS = 5


def browser_seconds() -> float:
    family = psutil.Process().children(recursive=True)
    return sum(sum(p.cpu_times()[:2]) for p in family if "chrom" in p.name())


def trial(lab: Lab, display: bool) -> tuple[float, float, float]:
    """Seconds after set-up, the share booked under `perfnb`, and the browser's share of a core."""
    source = f"import perfnb; perfnb.train(epochs=25, device='cpu', display={display});"
    lab.page.evaluate(
        f"text => {PANEL}.content.widgets[0].model.sharedModel.setSource(text)",
        source,
    )
    before, began = browser_seconds(), time.perf_counter()
    lab.run_all()
    lab.wait(600)
    browser = (browser_seconds() - before) / (time.perf_counter() - began)
    run = perfnb.load("last")
    seconds = run.wall - run.breakdown["setup"]
    return seconds, run.breakdown["perfnb"] / seconds, browser


def refresh_cost() -> None:
    for steps in (1000, 10**6):
        record, snapshots, times = long_record(steps), Snapshots(), []
        snapshots.take(record)
        for _ in range(200):
            record.add_step(1, 8, *[0.001] * 5)
            began = time.perf_counter()
            size = len(snapshots.take(record))
            times.append((time.perf_counter() - began) * 1e3)
        print(f"a refresh at {steps:,} steps: {spread(times)} ms, {size / 1e3:.0f} kB")


def main() -> None:
    refresh_cost()
    if find_browser() is None:
        print("The rest needs Chromium on PATH.")
        return
    with tempfile.TemporaryDirectory() as folder, running_lab(Path(folder)) as lab:
        lab.open("cost.ipynb", notebook("import perfnb; perfnb.train(epochs=1)"))
        lab.run_all()
        lab.wait()
        sides = {"shown": lambda: trial(lab, True), "hidden": lambda: trial(lab, False)}
        seen = {n: list(zip(*side, strict=True)) for n, side in interleaved(sides, ROUNDS).items()}
    for name, (_, booked, browser) in seen.items():
        print(f"{name}: booked {spread(booked, '.2%')}, browser {spread(browser, '.1%')} of a core")
    print(f"time with against without: {spread(ratios(seen['shown'][0], seen['hidden'][0]))}")
