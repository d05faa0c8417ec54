"""`train` and `tune` on a cell or a script, and `bench` on scripts."""

import pytest

import perfnb
from perfnb import PerfnbError
from perfnb.__main__ import main
from perfnb.api.user_block import Caller
from perfnb.commands import own_code, parsing, words

JOB = """
import sys, torch
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def learn():
    optimizer.zero_grad()
    net(torch.ones(3, 4)).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB + "print('given', sys.argv[1:])\nwhile True: learn()")


@pytest.mark.parametrize("command", ["train", "tune"])
def test_a_cell(command, shell, capsys):
    shell.run_cell(JOB)
    result = shell.run_cell(f"%%perfnb {command}\nfor at in range(4): learn()\nat * 111").result
    assert "333" in capsys.readouterr().out and perfnb.load(result.id).kind == command
    stopped = shell.run_cell(f"%%perfnb {command} --steps 3\nwhile True: learn()")
    assert stopped.success and len(perfnb.load(stopped.result.id).steps) == 3
    failed = shell.run_cell(f"%%perfnb {command}\nlearn()\n1 / 0")
    assert isinstance(failed.error_in_exec, ZeroDivisionError)
    assert perfnb.load("last").status == "failed"


@pytest.mark.parametrize("flags", ["train --kernels auto", "tune --allow loading", "profile --ops"])
def test_a_script(flags, capsys):
    assert main([*flags.split(), "--steps", "4", "job.py", "--steps", "9", "-h"]) == 0
    shown = capsys.readouterr().out
    assert "given ['--steps', '9', '-h']" in shown and "ended the code early" in shown
    run = perfnb.load("job.py")
    assert (run.kind, run.status, len(run.steps)) == (flags.split()[0], "finished", 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --epochs 2 job.py", "--epochs is for `train MODEL DATA`"),
        ("tune --workers 2 job.py", "--allow"),
        ("train mlp --seconds 2", "--seconds is for a script or a cell"),
        ("tune --allow loading", "--allow is for a script or a cell"),
        ("tune --allow speed job.py", "'loading'"),
        ("train --steps 0 job.py", "at least 1"),
        ("train nowhere.py", "no file nowhere.py"),
        ("bench job.py", "add another"),
        ("bench job.py job.py --compile", "Scripts take only"),
        ("bench job.py job.py extra", "not a .py file"),
        ("bench kernels --steps 3", "apply to scripts"),
    ],
)
def test_mistakes_are_one_line(line, message, capsys):
    assert main(line.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said and perfnb.runs().empty


def test_a_cell_takes_no_model(shell):
    assert "one percent sign" in str(shell.run_cell("%%perfnb train mlp\npass").error_in_exec)


def test_a_suggested_line_reads_back():
    options = {"prefetch": True, "workers": 2, "cache": False, "kernels": True}
    script = ["my job.py", "--tag", "{a} $b", ""]
    line = Caller("%perfnb", " ".join(map(words.quoted, script))).line("train", "", options)
    _, name, *rest = words.split(line, {})
    assert parsing.parse(name, rest, "%perfnb", {}) == {**options, "script": script}


def test_under_torchrun_a_suggested_line_keeps_its_flags(monkeypatch):
    started = "/env/python /env/torchrun --nnodes=2 --nproc-per-node 4 -m perfnb tune job.py"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: started.split())
    assert own_code.launcher() == "torchrun --nnodes=2 --nproc-per-node 4 -m perfnb"


def test_bench_runs_scripts_in_turns_and_checks_the_loss(tmp_path, capfd):
    diverging = "optimizer.param_groups[0]['lr'] = float(sys.argv[1])\nwhile True: learn()"
    (tmp_path / "new.py").write_text(JOB + diverging)
    result = perfnb.bench("job.py", "new.py 1e30", steps=12, repeats=2)
    assert result.table.runs.to_dict() == {"job.py": 2, "new.py 1e30": 2}
    assert result.table.verdict["new.py 1e30"].endswith("NaN loss")
    shown = "".join(capfd.readouterr())
    assert "paired by round" in shown and "given" not in shown
    assert perfnb.runs().steps.tolist() == [12] * 4


@pytest.mark.parametrize(
    ("code", "message"),
    [("raise SystemExit('no data here')", "failed.*no data here"), ("", "no optimizer step")],
)
def test_bench_names_a_script_that_does_not_train(tmp_path, code, message):
    (tmp_path / "bad.py").write_text(code)
    with pytest.raises(PerfnbError, match=f"bad.py .*{message}"):
        perfnb.bench(["bad.py", "bad.py"], steps=3, display=False)
