import io
import subprocess
import sys

import pytest

import perfnb
from perfnb.__main__ import main
from tests.support import jobs

JOB = """
import torch
net = torch.nn.Linear(2, 3)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
loader = [(torch.randn(4, 2), torch.arange(4) % 3) for _ in range(3)]
def broken(model, batch): raise ValueError("my own")
"""


def test_the_magic_trains_variables_and_returns_the_run(shell, capsys):
    shell.run_cell(JOB)
    result = shell.run_cell(
        'run = %perfnb train net loader --val loader --epochs 2 --name "wide net"'
    )
    run = shell.user_ns["run"]
    assert result.success and (run.name, len(run.steps)) == ("wide net", 6)
    assert capsys.readouterr().out.count("wide net: finished") == 1
    assert shell.run_cell("%perfnb runs").result.id.tolist() == [run.id]
    assert shell.run_cell("%perfnb show 'wide net'").result.id == run.id
    assert shell.run_cell("%perfnb delete {run}").result == run.id
    assert perfnb.runs().empty


def test_a_mistake_in_the_magic_fails_the_cell_with_one_line(shell, capsys):
    assert not shell.run_cell("%perfnb trian").success
    (line,) = capsys.readouterr().out.strip().splitlines()
    assert "Did you mean 'train'" in line


def test_the_users_exception_keeps_its_traceback(shell, capsys):
    shell.run_cell(JOB)
    result = shell.run_cell("%perfnb train net loader --step broken")
    assert isinstance(result.error_in_exec, ValueError) and "Traceback" in capsys.readouterr().out


def test_the_shell_command_takes_objects_from_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    job = tmp_path / "my job.py"
    job.write_text(JOB)
    objects = [f"{job}:net", f"{job}:loader", "--optimizer", f"{job}:optimizer"]
    assert main(["train", *objects, "--epochs", "2", "--name", "[red]x :smile:"]) == 0
    out, err = capsys.readouterr()
    assert "[red]x :smile:: finished" in out and "samples a second" in out
    assert "epoch  2 train  loss" in err and "(best" in err
    assert main(["runs"]) == main(["show"]) == main(["delete", "last"]) == 0
    assert capsys.readouterr().out.count("[red]x :smile:") == 3
    assert main(["train", f"{job}:nett"]) == 2
    assert "Did you mean 'net'" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["train", "--help"], ["delete", "-h"]])
def test_help(arguments, capsys):
    assert main(arguments) == 0
    assert capsys.readouterr().out.startswith("usage: perfnb")


def test_a_mistake_in_the_shell_exits_with_2_and_one_line():
    done = subprocess.run(
        [sys.executable, "-m", "perfnb", "show", "x"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["runs"], {"torch", "numba"}),
        (["show"], {"torch", "numba"}),
        (["train", "mlp", "--steps=2", "--plain"], {"numba", "IPython", "ipywidgets", "bokeh"}),
    ],
)
def test_a_command_loads_only_what_it_needs(arguments, unwanted):
    jobs.train(jobs.classifier(), jobs.loader())
    code = f"import sys, perfnb.__main__ as m; assert m.main({arguments}) == 0; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "perfnb.records" in loaded and not unwanted & set(loaded)


def test_a_magic_in_a_function_sees_its_locals(shell):
    shell.run_cell(JOB + "lr = 0.5")
    shell.run_cell(
        "def trial(lr):\n"
        "    net = torch.nn.Linear(2, 3)\n"
        "    run = %perfnb train net loader --lr {lr} --no-display\n"
        "    return run.model is net, run.config['lr']"
    )
    assert shell.run_cell("trial(0.25)").result == (True, 0.25)


def test_a_narrow_encoding_or_a_closed_pipe_does_not_end_the_run(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    monkeypatch.setattr(sys, "stderr", Closed())
    assert jobs.train(jobs.classifier(), jobs.loader(), display=True).status == "finished"
    assert b"samples a second" in written.getvalue()
