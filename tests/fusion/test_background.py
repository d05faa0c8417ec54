"""An unseeded run does not wait for the compiler, and a seeded one does."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import perfnb
from perfnb.fusion import agreement, background, choosing
from perfnb.kernels import usage
from tests.support import jobs
from tests.support.kernel_checks import Uses
from tests.support.models import forget_checks


@pytest.fixture
def cold(monkeypatch):
    """An unseeded process whose dropout kernel is not cached, with a fake clock and compiler."""
    state = SimpleNamespace(clock=jobs.FakeClock(), started=[], is_cached=False, exit_code=None)

    def start(checks, is_urgent):
        state.started.append(is_urgent)
        return SimpleNamespace(poll=lambda: state.exit_code, kill=lambda: 0, wait=lambda: 0)

    def check():
        if not state.is_cached:
            usage.before_compiling()
        return True

    monkeypatch.setattr(agreement, "dropout", check)
    monkeypatch.setattr(choosing, "compiler", background.Compiler(start, state.clock))
    monkeypatch.setattr(choosing, "_reasons_to_wait", [])
    torch.manual_seed(0x9E3779B97F4A7C15)
    forget_checks()
    yield state
    forget_checks()


def dropping():
    fast, x = perfnb.accelerate(nn.Dropout(), display=False), torch.ones(1 << 16)

    def ran():
        with usage.observed_by(uses := Uses()):
            fast(x)
        return uses[0][4]

    return ran


def test_training_goes_on_in_torch_and_takes_the_kernel_once_it_is_ready(cold):
    ran = dropping()
    assert [ran(), ran()] == ["torch"] * 2 and not cold.started  # too short to pay, so far
    cold.clock.advance(2)
    assert [ran(), ran()] == ["torch"] * 2 and cold.started == [False]
    cold.clock.advance(3600)  # a pause between cells
    assert ran() == "torch" and cold.started == [False]
    for _ in range(20):
        ran(), cold.clock.advance(1)
    assert [ran(), ran()] == ["torch"] * 2 and cold.started == [False, True]
    cold.is_cached, cold.exit_code = True, 0
    assert ran() == "numba"


def test_if_the_other_process_fails_this_one_compiles(cold):
    ran = dropping()
    ran(), cold.clock.advance(2), ran()
    cold.exit_code = 1
    assert ran() == "numba" and cold.started == [False]


@pytest.mark.parametrize("seed", [None, 0, 2**32 - 1])
def test_the_run_says_which_it_did(cold, seed):
    model = nn.Sequential(nn.Linear(2, 1024), nn.Dropout())
    run = jobs.train(model, [(torch.ones(64, 2), torch.arange(64))] * 3, seed=seed)
    (row,) = run.kernels.itertuples()
    note = run._record.notes["kernels"]
    if seed is None:
        assert (row.ran, row.why) == ("torch", choosing.COMPILING.why) and "another process" in note
    else:
        assert row.ran == "numba" and "since it is seeded" in note


PROGRAM = """
import torch, perfnb
from perfnb.fusion import background
from perfnb.kernels import usage
from perfnb.kernels.checks import Uses

torch.manual_seed(0x9E3779B97F4A7C15)
background._GATHERING_SECONDS = background._PATIENT_SECONDS = 0
fast, x = perfnb.accelerate(torch.nn.Dropout()), torch.ones(1 << 16)
with usage.observed_by(uses := Uses()):
    fast(x), fast(x)
    assert background.compiler._process.wait() == 0
    fast(x)
assert [use[4] for use in uses] == ["torch", "torch", "numba"]
assert usage.compile_counts()[0] == 0
"""


def test_a_real_process_fills_an_empty_cache(tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
