"""The CUDA kernels: in Numba's simulator, through the compiler and assembler, and on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from perfnb import kernels
from tests.support import kernel_checks as checks
from tests.support.jobs import missing

ROOT = Path(__file__).parents[2]
NAMES = list(checks.device_cases("cpu"))


def without_gpu(*arguments, **variables):
    command = [sys.executable, "-m", "tests.support.cuda_without_gpu", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **variables})
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def simulated():
    return without_gpu("simulate", NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.parametrize("name", NAMES)
def test_in_the_simulator(simulated, name):
    assert simulated[name] is None, simulated[name]


@pytest.mark.timeout(600)
def test_every_kernel_assembles_without_spills_float64_or_64_bit_division():
    ptxas = next((p for folder in sys.path for p in Path(folder).glob("nvidia/*/bin/ptxas")), None)
    if ptxas is None:
        missing("needs numba-cuda and ptxas, which the dev extra has on Linux")
    reports = without_gpu("assemble", str(ptxas))
    ours = [report for report in reports if report["kernel"].startswith("perfnb")]
    controls = [report for report in reports if report not in ours]
    assert [(report["float64"], report["division64"]) for report in controls] == [(True, True)] * 3
    sources = (ROOT / "perfnb/kernels").glob("*/cuda.py")
    launched = sum(source.read_text().count("gpu.launch") for source in sources)
    assert len({report["kernel"] for report in ours}) == launched
    assert {tuple(report["cc"]) for report in ours} == {(7, 5), (8, 0), (9, 0)}
    for report in ours:
        assert set(report["stack_and_spills"]) == {0}, report
        assert not (report["float64"] or report["division64"] or report["calls"]), report
        assert report["registers"] <= 64, report  # so that 1,024 threads fit on a multiprocessor
        assert report["shared"] == any(word in report["kernel"] for word in ("sum", "finish"))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 401])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name, batch):
    checks.device_cases("cuda", batch)[name]()


@pytest.mark.gpu
def test_kernels_follow_torchs_stream_and_never_wait_for_it():
    x, busy = (
        checks.values((64, 8, 64, 64), "last", device="cuda"),
        torch.randn(8192, 8192, device="cuda"),
    )

    def work(op):
        leaf = (x + (busy @ busy)[0, 0] * 0).requires_grad_()  # ready only after a long while
        out = op(leaf, None, None, training=True, pooling=checks.RESNET_POOL)
        return [out, *torch.autograd.grad(out.square().sum(), leaf)]

    expected = [t.cpu() for t in work(checks.stock_block)]
    checks.in_numba(kernels.batch_norm, x, None, None, training=True)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        work(checks.our_block)
        stream.synchronize()
        torch.cuda._sleep(2_000_000_000)
        found = work(checks.our_block)
        assert not stream.query()
    stream.synchronize()
    checks.assert_close(found, expected, torch.float32, 1e-3)
