"""Planted faults, on a simulated host and GPU. Removing a fault shows what its fix really gains."""

import pytest

import perfnb
from tests.support.traces import A100, MS, Job, write

V100 = A100 | {"name": "Made-up V100", "computeMajor": 7, "numSms": 80}
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*, unsigned long, ncclWork*)"


@pytest.fixture
def imported(tmp_path):
    def imported(step, properties=A100):
        job = Job(properties).run(step, steps=8)
        run = perfnb.import_trace(write(tmp_path / "a.json", job.content))
        run.true_seconds = (max(job.now, *job.free_at.values()) - 5e12) / 1e6
        return run

    return imported


def loading(job, fault):
    job.load(30 * MS * fault)
    job.kernels(20, MS)
    job.item()


def launches(job, fault):
    job.kernels(500, 10, host=50 if fault else 10)


def reading_back(job, fault):
    job.pause(8 * MS)
    job.kernels(20, MS)
    if fault:
        job.item()


def copying(job, fault):
    if fault:
        job.upload(8 * MS)
    job.kernels(20, MS)
    job.item()


def exchanging(job, fault):
    job.kernels(20, MS)
    job.kernels(1, 10 * MS, NCCL, stream=7 if fault else 20)
    job.item()


def single_precision(job, fault):
    job.kernels(20, MS if fault else MS / 8, *["ampere_sgemm_128x64_nn"] * fault)
    job.item()


def small_kernels(job, fault):
    job.kernels(20, MS if fault else MS / 4, blocks=27 if fault else 108)
    job.item()


def host_code(job, fault):
    job.span("save", lambda: job.pause(20 * MS * fault))
    job.kernels(500, 10)


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("input", loading),
        ("launch", launches),
        ("sync", reading_back),
        ("transfer", copying),
        ("communication", exchanging),
        ("precision", single_precision),
        ("batch-size", small_kernels),
        ("stall", host_code),
    ],
)
def test_a_fault_is_named_alone_with_the_gain_that_removing_it_gives(imported, kind, step):
    slow, mended = imported(lambda job: step(job, True)), imported(lambda job: step(job, False))
    (finding,) = slow.findings
    assert finding.kind == kind and finding.fix
    assert finding.gain == pytest.approx(slow.true_seconds / mended.true_seconds, rel=0.03)
    assert kind not in [finding.kind for finding in mended.findings]


def test_a_sync_that_waits_for_nothing_is_not_blamed_for_a_slow_host(imported):
    run = imported(lambda job: (launches(job, True), job.item()))
    assert [finding.kind for finding in run.findings] == ["launch"] and run.gpu["sync"] < 0.01


def test_a_busy_gpu_gets_no_finding_about_the_host(imported):
    run = imported(lambda job: (job.kernels(50, MS), job.load(30 * MS), job.item()))
    assert run.breakdown["data"] > run.wall / 2 and run.gpu["busy"] > 0.99 and not run.findings


def test_faster_kernels_are_not_advised_while_the_host_is_the_limit(imported):
    run = imported(lambda job: job.kernels(500, 30, "ampere_sgemm_128x64_nn", host=50, blocks=27))
    assert [finding.kind for finding in run.findings] == ["launch"]


@pytest.mark.parametrize(
    ("properties", "dtypes"),
    [(A100, ["bfloat16"]), (V100, ["float16"]), (V100 | {"computeMajor": 6}, []), ({}, [])],
)
def test_the_precision_is_one_that_the_gpu_has(imported, properties, dtypes):
    run = imported(lambda job: single_precision(job, True), properties)
    assert [finding.speedups["precision"] for finding in run.findings] == dtypes


def test_streams_overlap_and_gpus_are_averaged(imported):
    def step(job):
        job.kernels(1, 10 * MS)
        job.kernels(1, 10 * MS, stream=8)
        job.kernels(1, 5 * MS, gpu=1)
        job.pause(20 * MS)

    run = imported(step)
    assert run.gpu["busy"] == pytest.approx((0.5 + 0.25) / 2, abs=0.005)
    assert "GPU 0 50%, GPU 1 25%" in run.notes["GPU"]


def test_it_says_when_the_host_ran_ahead_of_the_gpu(imported):
    assert "ran ahead" in imported(lambda job: job.kernels(100, 100, host=50)).notes["steps"]
