import sys

import pytest
import torch

import perfnb
from perfnb.__main__ import main
from perfnb.api import doctor
from perfnb.checkup import kernels, loading, profiling, speedups
from perfnb.records.checkup import require, run_check

CPU = torch.device("cpu")


def child(monkeypatch, code):
    """Stands in for the other process, which plans three checks and passes the first."""
    lines = '["a", "b", "c"]\n{"check": "a", "status": "passed"}\n'
    start = f"import sys, pathlib; pathlib.Path(sys.argv[1]).write_text({lines!r})"
    monkeypatch.setattr(doctor, "_CHILD", [sys.executable, "-c", f"{start}; {code}"])


def test_it_passes_here_and_stores_nothing(home, capsys):
    state = torch.get_rng_state()
    result = perfnb.doctor()
    printed = capsys.readouterr().out
    assert result.passed, printed
    assert result.table.status["cpu: prefetch under load"] == "passed"
    assert all(row.detail for row in result.rows if row.status == "skipped")
    assert torch.__version__ in printed and all(name in printed for name in result.table.index)
    assert not home.exists() and torch.equal(state, torch.get_rng_state())


WRONG_CROP = """
import sys, torch
from perfnb.checkup import __main__ as checkup, kernels
from perfnb.kernels.crop import cpu

def wrong(*args, launch=cpu.launch):
    launch(*args)
    for out in args:
        if torch.is_tensor(out) and out.ndim == 4 and out.is_floating_point():
            out[-1, -1, -1, -1] += 0.01

cpu.launch = wrong
checkup.checks = lambda: dict(list(kernels.checks(torch.device("cpu")).items())[:2])
checkup.main(sys.argv[1])
"""


def test_a_wrong_kernel_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_CHILD", [sys.executable, "-c", WRONG_CROP])
    assert main(["doctor"]) == 1
    printed = capsys.readouterr()
    assert "a pixel differs" in printed.out and "1 passed, 1 failed" in printed.out
    assert "cpu: kernel for crop" in printed.err.splitlines()[-1]


def test_a_silent_fall_back_to_torch_is_a_failure(monkeypatch):
    monkeypatch.setattr(perfnb.kernels, "max_pool2d", torch.nn.functional.max_pool2d)
    row = run_check("", kernels.checks(CPU)["cpu: kernel for max pool"])
    assert row.status == "failed" and "did not run" in row.detail


def test_a_cache_that_lends_a_buffer_twice_is_a_failure(monkeypatch):
    shared = torch.empty(1 << 18)
    monkeypatch.setattr(perfnb.ArrayCache, "empty", lambda _, size: shared[:size])
    assert "was reused" in run_check("", loading.checks(CPU)["cpu: array cache under load"]).detail


def test_a_crash_fails_its_own_check_and_a_late_check_is_skipped(monkeypatch):
    child(monkeypatch, "sys.exit('broken')")
    table = perfnb.doctor(display=False).table
    assert table.status[["a", "b", "c"]].tolist() == ["passed", "failed", "skipped"]
    assert "broken" in table.detail["b"]
    child(monkeypatch, "import time; time.sleep(600)")
    monkeypatch.setattr(doctor, "_SECONDS", 0.2)
    result = perfnb.doctor(display=False)
    assert result.passed and "time ran out" in result.rows[-1].detail


@pytest.mark.parametrize(
    ("outcomes", "busy", "status"),
    [([0, 0, 1], False, "passed"), ([0, 0, 0], True, "skipped"), ([0, 0, 0], False, "failed")],
)
def test_a_timed_check_fails_only_on_a_quiet_machine(monkeypatch, outcomes, busy, status):
    monkeypatch.setattr(profiling, "is_busy", lambda: busy)
    left = iter(outcomes)
    row = run_check("", lambda: profiling.patiently(lambda: require(next(left), "wrong")))
    assert row.status == status


def test_the_speedups_check_passes_skips_and_fails_on_the_cpu(monkeypatch):
    checks = speedups.checks(CPU)
    float16 = checks["cpu: precision='float16'"]
    assert (row := run_check("", float16)).status == "passed", row
    assert run_check("", checks["cpu: tf32=True"]).status == "skipped"
    monkeypatch.setattr("perfnb.loops.loss_scaling.LossScaling._unscale", lambda *_: None)
    assert "differ from stock" in run_check("", float16).detail
