"""Traces from real GPUs give the readings that were established for them independently."""

import pytest

import perfnb
from tests.support.traces import content_of, recorded, write

READINGS = {  # steps, milliseconds, busy, findings
    "v100-no-workers": (6, 1049, 0.560, ["input"]),
    "v100-four-workers": (6, 839, 0.724, ["launch", "transfer"]),
    "a100-mostly-idle": (3, 667, 0.236, ["launch", "stall"]),
    "v100-busy": (5, 394, 0.974, ["precision"]),
    "v100-busy-with-item": (6, 745, 0.963, ["precision", "communication"]),
    "mi250-toy": (1, 9.4, 0.016, []),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_recorded_trace_gives_its_reading(name):
    steps, milliseconds, busy, kinds = READINGS[name]
    run = perfnb.load(perfnb.import_trace(recorded(name)).id)
    assert (run.kind, run.name, len(run.steps)) == ("trace", name, steps)
    assert run.wall * 1e3 == pytest.approx(milliseconds, abs=0.6)
    assert run.gpu["busy"] == pytest.approx(busy, abs=0.001)
    assert run.gpu["busy":"queued"].sum() == pytest.approx(1)
    assert [finding.kind for finding in run.findings] == kinds
    assert all(f.fix and 1 < f.gain <= 1 / (1 - f.share) + 1e-9 for f in run.findings)
    assert sum(finding.share for finding in run.findings) < 1
    if name in ("v100-no-workers", "v100-four-workers"):
        loading = {"v100-no-workers": 0.416, "v100-four-workers": 0.0085}[name]
        assert run.breakdown["data"] == pytest.approx(loading, abs=0.0005)
    if name == "v100-busy-with-item":
        collectives = run.gpu_kernels[run.gpu_kernels["name"].str.startswith("nccl")]
        assert collectives["seconds"].sum() == pytest.approx(0.251, abs=0.001)
        assert run.findings[0].speedups == {"precision": "float16"}


@pytest.mark.parametrize("name", ["v100-no-workers", "a100-mostly-idle", "v100-busy"])
def test_it_reads_the_same_without_its_step_marks(name, tmp_path):
    content = content_of(recorded(name))
    events = content["traceEvents"]
    events[:] = [event for event in events if not event["name"].startswith("ProfilerStep")]
    run = perfnb.import_trace(write(tmp_path / "a.json", content))
    steps, _, busy, kinds = READINGS[name]
    assert len(run.steps) == steps and run.gpu["busy"] == pytest.approx(busy, abs=0.01)
    assert [finding.kind for finding in run.findings] == kinds


def test_a_trace_of_cuda_alone_still_explains_the_idle_time(tmp_path):
    content = content_of(recorded("a100-mostly-idle"))
    events = content["traceEvents"]
    events[:] = [event for event in events if event.get("cat") not in ("cpu_op", "user_annotation")]
    run = perfnb.import_trace(write(tmp_path / "a.json", content))
    assert run.steps.empty and run.gpu["busy"] == pytest.approx(0.236, abs=0.01)
    assert run.findings[0].kind == "launch"
