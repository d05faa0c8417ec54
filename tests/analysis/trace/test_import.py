"""An imported trace is a run like any other."""

import json
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset

import perfnb
from perfnb.__main__ import main
from perfnb.views.report import html
from tests.support.traces import MS, Job, write

TOKEN = "hf_" + "Zq8Xw3Lk9Rt2Vb7Nm4Jp6Hs1Dc5Fg0Ay"


class Slow(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.ones(8)


class Sleeps(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        time.sleep(0.006)
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.012)
        return gradient


def loop(after_step=lambda: None, closure=False, optimizers=1):
    model = nn.Linear(8, 2)
    first, *others = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(optimizers))
    for batch in DataLoader(Slow(), batch_size=4):

        def learn(batch=batch):
            first.zero_grad()
            Sleeps.apply(model(batch)).sum().backward()

        first.step(learn if closure else learn())
        for optimizer in others:
            optimizer.step()
        time.sleep(0.003)
        after_step()


@pytest.mark.parametrize(
    ("marked", "options"),
    [(True, {}), (False, {}), (False, {"closure": True}), (False, {"optimizers": 2})],
)
def test_a_cpu_trace_agrees_with_a_profile_of_the_same_loop(tmp_path, marked, options):
    loop()
    schedule = torch.profiler.schedule(wait=0, warmup=0, active=7) if marked else None
    # Both watch the same execution, so that the machine's load cannot set them apart.
    with perfnb.profile(display=False) as run, torch.profiler.profile(schedule=schedule) as traced:
        loop(traced.step, **options)
    traced.export_chrome_trace(str(tmp_path / "a.json"))
    imported = perfnb.import_trace(tmp_path / "a.json")
    assert len(imported.steps) == len(run.steps) == 6 and imported.gpu.empty and run.gpu.empty
    for phase in ("data", "forward", "backward"):
        assert imported.steps[phase][1:].median() == pytest.approx(
            run.steps[phase][1:].median(), rel=0.25
        )
    assert imported.steps["wall"].sum() == pytest.approx(imported.wall)
    assert imported.findings[0].kind == run.findings[0].kind == "input"
    assert "loader.num_workers" in imported.findings[0].fix
    assert "aten::addmm" in set(imported.ops["name"])


def launch_bound(path, host):
    return write(path, Job().run(lambda job: job.kernels(300, 10, host=host)).content)


def test_show_compare_and_export_accept_it(tmp_path, capsys):
    assert main(["import", str(launch_bound(tmp_path / "slow.pt.trace.json", 80))]) == 0
    assert "GPU idle: launch" in capsys.readouterr().out
    perfnb.import_trace(launch_bound(tmp_path / "b.json", 40), name="fast")
    with pytest.warns(UserWarning):
        result = perfnb.compare("slow", "fast", display=False)
    assert result.table["speedup"].iloc[-1] == pytest.approx(2)
    page = perfnb.export("fast", tmp_path / "report.html").read_text()
    assert "Where the GPU's time went" in page and "s16816gemm" in page
    events = json.loads(perfnb.export("fast", tmp_path / "out.json").read_text())["traceEvents"]
    assert sum(event["name"] == "busy" for event in events) == 1800
    assert perfnb.export("fast", tmp_path / "tables", to="csv").exists()


def test_the_magic_imports(shell, tmp_path):
    path = launch_bound(tmp_path / "a.json", 40)
    assert shell.run_line_magic("perfnb", f"import '{path}' --name mine").name == "mine"


def test_a_traces_text_is_masked_when_stored_and_escaped_when_shown(tmp_path, home, capsys):
    text = f"<img src=x onerror=alert(1)> \x1b[2J {TOKEN}"

    def step(job):
        job.span(f"{text} password=hunter2!", lambda: job.pause(20 * MS))
        job.kernels(500, 10, name=text)

    content = Job({"name": text}).run(step).content
    run = perfnb.show(perfnb.import_trace(write(tmp_path / f"{TOKEN}.json", content)))
    assert "onerror" in run.findings[0].where and "onerror" in run.gpu_kernels["name"][0]
    page = perfnb.export(run, tmp_path / "report.html").read_text()
    stored = "".join(file.read_text() for file in home.glob("*/*.json"))
    for output in (page, stored, capsys.readouterr().out):
        assert not any(part in output for part in (TOKEN[3:12], "hunter2", "\x1b", "\\u001b"))
    assert "<img src=x" not in page and "&lt;img src=x" in page


def test_an_import_loads_torch_only_to_write_a_speedups_code(tmp_path):
    path = launch_bound(tmp_path / "a.json", 10)
    code = "import perfnb, sys; perfnb.import_trace(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def _everything(job):
    job.load(2 * MS)
    job.upload(MS)
    job.kernels(2, MS, "volta_sgemm_64x64_nt", blocks=4)
    job.span(
        "autograd::engine::evaluate_function: MmBackward0", lambda: job.kernels(1, MS), "cpu_op"
    )
    job.kernels(1, MS, "ncclKernel_AllReduce", gpu=1)
    job.span("Optimizer.step#SGD.step", job.item)


EVERYTHING = Job().run(_everything, steps=3).content
CATEGORIES = sorted({event["cat"] for event in EVERYTHING["traceEvents"]})


@given(
    st.sets(st.sampled_from(CATEGORIES), min_size=1), st.randoms(), st.sampled_from([0.1, 0.6, 1])
)
def test_any_part_of_a_trace_opens_and_adds_up(tmp_path, categories, random, kept):
    events = [e for e in EVERYTHING["traceEvents"] if e["cat"] in categories]
    events = random.sample(events, max(1, int(kept * len(events))))
    path = write(tmp_path / "a.json", EVERYTHING | {"traceEvents": events})
    run = perfnb.import_trace(path)
    assert run.wall > 0 and (run.gpu.empty or run.gpu["busy":"queued"].sum() == pytest.approx(1))
    assert sum(finding.share for finding in run.findings) <= 1 + 1e-9
    assert html.bundle(run._record)
