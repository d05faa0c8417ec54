"""`%%perfnb profile` in a real IPython shell, and `perfnb profile SCRIPT`."""

import subprocess
import sys

import pytest

import perfnb

SETUP = """
import time, torch
from torch.utils.data import DataLoader, Dataset
net = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def learn(x):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()
"""


def run_cell(shell, source):
    return shell.run_cell(source, store_history=True)


@pytest.fixture
def ready(shell):
    run_cell(shell, SETUP).raise_error()
    return shell


def test_variables_stay_and_each_execution_is_a_run(ready, capsys):
    cell = "%%perfnb profile --name 'my loop'\n"
    cell += "for at in range(4):\n    learn(torch.ones(3, 4))\nat * 111"
    first, second = run_cell(ready, cell).result, run_cell(ready, cell).result
    assert ready.user_ns["at"] == 3 and "333" in capsys.readouterr().out
    assert first.id != second.id and perfnb.runs().name.tolist() == ["my loop"] * 2
    assert second.steps.samples.tolist() == [3] * 4


@pytest.mark.parametrize(
    ("error", "status"), [("ZeroDivisionError", "failed"), ("KeyboardInterrupt", "interrupted")]
)
def test_an_error_fails_the_cell_so_that_run_all_stops(ready, error, status):
    result = run_cell(ready, f"%%perfnb profile\nlearn(torch.ones(3, 4))\nraise {error}\nlater = 1")
    assert not result.success and type(result.error_in_exec).__name__ == error
    assert "later" not in ready.user_ns
    assert perfnb.load("last").status == status and len(perfnb.load("last").steps) == 1


def test_a_syntax_error_fails_the_cell(ready):
    assert not run_cell(ready, "%%perfnb profile\nfor x in").success


def test_magics_and_braces_in_the_cell_work_as_they_did(ready):
    run_cell(ready, "%%perfnb profile\nwhere = %pwd\ntext = f'{1 + 1} $HOME'").raise_error()
    assert ready.user_ns["text"] == "2 $HOME" and ready.user_ns["where"]


def test_get_batch_is_named_by_function_cell_and_line(ready):
    cell = """%%perfnb profile
def get_batch():
    x = torch.ones(8, 4)
    time.sleep(0.03)
    return x

for step in range(20):
    x = get_batch()
    learn(x)
"""
    result = run_cell(ready, cell)
    run, place = result.result, f"get_batch (cell {result.execution_count}, line 4)"
    (found,) = [finding for finding in run.findings if finding.kind == "input"]
    assert found.where == place and "perfnb.prefetch(get_batch()" in found.fix
    assert run.steps.samples.tolist() == [8] * 20
    assert run.breakdown["data"] > run.breakdown["other"]


def test_a_cell_with_no_optimizer_gets_its_lines(ready, capsys):
    cell = "%%perfnb profile\ndef nap():\n    time.sleep(0.5)\nnap()"
    run = run_cell(ready, cell).result
    top = run.functions.iloc[0]
    assert (top.function, top.source) == ("nap", "time.sleep(0.5)")
    assert top["where"].endswith("line 3") and run.steps.empty and run.findings == []
    assert "plain time profile" in capsys.readouterr().out


def test_a_script_gets_its_arguments_and_its_exit_status(tmp_path):
    script = tmp_path / "my job.py"
    ending = "learn(torch.ones(3, 4))\nimport sys\nprint(__name__, sys.argv[1:])\nsys.exit(5)"
    script.write_text(SETUP + ending)
    command = [sys.executable, "-m", "perfnb", "profile", "--name=x", script, "--name", "y", "-h"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 5 and "__main__ ['--name', 'y', '-h']" in done.stdout
    assert perfnb.load("x").status == "failed" and len(perfnb.load("x").steps) == 1


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%perfnb profile", "nothing to profile"),
        ("%perfnb profile nowhere.py", "no file nowhere.py"),
        ("%%perfnb profile --opz\nran = 1", "--ops"),
        ("%%perfnb profile job.py\nran = 1", "job.py"),
    ],
)
def test_mistakes_are_one_line(ready, cell, message, capsys):
    assert not run_cell(ready, cell).success and "ran" not in ready.user_ns
    shown = "".join(capsys.readouterr())
    assert message in shown and "Traceback" not in shown
    assert perfnb.runs().empty
