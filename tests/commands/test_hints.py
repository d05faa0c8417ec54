"""A command that perfnb prints works when it is pasted where it was printed."""

import re
import shlex
import sys

import pytest

import perfnb
from perfnb.__main__ import main
from perfnb.commands.parsing import parse
from perfnb.errors import PerfnbError, as_typed_here
from perfnb.views import offers

JOB = """
import time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 12
    def __getitem__(self, at):
        time.sleep(0.02)
        return torch.ones(4), at % 2
net, rows = torch.nn.Linear(4, 2), torch.utils.data.DataLoader(Slow())
"""
LOOP = """opt = torch.optim.SGD(net.parameters(), 0.1)
for x, y in rows:
    net(x).sum().backward(); opt.step()"""


def run(shell, source):
    result = shell.run_cell(source, store_history=True)
    result.raise_error()
    return result.result


def shown_error(shell, source):
    return shell.run_cell(source).error_in_exec._render_traceback_()[0]


def fix_of(result):
    return next(finding.fix for finding in result.findings if finding.kind == "input")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train mlp --cache of", "train mlp --cache off"),
        ("train --fused flase mlp", "train --fused false mlp"),
        ("train mlp --sweep batch-size=8, 16", "train mlp --sweep batch-size=8,16"),
        ("train mlp --sweep batch-size = 8 , 16", "train mlp --sweep batch-size=8,16"),
        (
            "train mlp --sweep batch-size 8 16 --seed 1",
            "train mlp --sweep batch-size=8,16 --seed 1",
        ),
        ("tune --allow loading, compile a.py", "tune --allow loading,compile a.py"),
        ("train --name my run mlp", "train --name 'my run' mlp"),
        ("train mlp batch_size=8", "train mlp --batch-size 8"),
        ("show bench kernels", "show 'bench kernels'"),
        ("export bench kernels a.html", "export 'bench kernels' a.html"),
    ],
)
def test_a_slip_gets_the_command_that_was_meant(typed, meant):
    name, *words = typed.split()
    with pytest.raises(PerfnbError, match=re.escape(f"did you mean `perfnb {meant}`?")):
        parse(name, words, "perfnb", None)


def test_a_misspelt_model_after_a_switch_is_not_taken_for_its_value():
    with pytest.raises(PerfnbError, match="Did you mean 'mlp'"):
        parse("train", ["--plain", "mpl"], "perfnb", None)


def test_the_commands_in_errors_run_in_a_notebook(shell, tmp_path):
    run(shell, JOB + "%perfnb train net rows --steps 1 --no-display")
    assert "'last'" in shown_error(shell, "%perfnb show latest")
    for mistake in ("%perfnb show nothing", f"%perfnb export {tmp_path}/report.html"):
        command = shown_error(shell, mistake).split("`")[1]
        assert command[0] == "%" and all(run(shell, command) is not None for _ in range(2))
    assert (tmp_path / "report.html").exists()
    command = shown_error(shell, "%%perfnb profile\nraise KeyboardInterrupt").split("`")[1]
    assert run(shell, command).status == "interrupted"


def test_loading_the_extension_binds_its_name_but_takes_none_of_the_users(shell):
    assert run(shell, "perfnb.runs()").empty
    assert run(shell, "perfnb = 3\n%reload_ext perfnb\nperfnb") == 3
    del shell.magics_manager.magics["line"]["perfnb"]
    assert "`%load_ext perfnb` first" in as_typed_here("See `perfnb runs`.")


@pytest.mark.parametrize(
    "call",
    [
        "%perfnb train {net} rows --lr {1 / 4} --plain --no-display",
        "perfnb.train(net, rows, lr=0.25, plain=True, display=False)",
    ],
)
def test_the_fix_for_train_repeats_the_users_call(shell, call):
    fix = fix_of(run(shell, JOB + call))
    for _ in range(2):
        config = run(shell, fix).config
        assert (config["lr"], config["model"]) == (0.25, "Linear")
        assert config["prefetch"] == 2 or config["workers"]


def test_with_an_unnamed_model_the_fix_is_only_advice(shell):
    fix = fix_of(run(shell, JOB + "perfnb.train(torch.nn.Linear(4, 2), rows, display=False)"))
    assert "Give train" in fix and run(shell, fix) is None


def test_in_a_shell_the_fix_is_a_shell_command(tmp_path, monkeypatch):
    (job := tmp_path / "my job.py").write_text(JOB)
    monkeypatch.setattr(sys, "argv", ["perfnb"])
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert main(["train", f"{job}:net", f"{job}:rows", "--no-display"]) == 0
    program, *words = shlex.split(fix_of(perfnb.load("last")), comments=True)
    assert program == "perfnb" and main(words) == 0
    config = perfnb.load("last").config
    assert config["prefetch"] == 2 or config["workers"]


def test_the_sweep_that_compare_suggests_has_the_users_names(shell):
    run(shell, JOB + "rows = [rows.dataset[0]] * 8")
    for size in (2, 4):
        run(shell, f"dl = torch.utils.data.DataLoader(rows, {size})")
        run(shell, f"%perfnb train net dl --name b{size} --no-display")
    [warning] = perfnb.compare("b2", "b4").warnings[-1:]
    assert "train net dl.dataset --epochs 1 --sweep batch-size=2,4" in warning


def test_compare_after_a_sweep_has_the_sweeps_baseline():
    swept = perfnb.train("mlp", steps=2, plain=True, sweep={"batch_size": [8, 4, 16]}, repeats=1)
    assert perfnb.compare().table.index.tolist() == swept.table.index.tolist()


def test_runs_shows_units_and_holds_numbers(shell):
    run(shell, JOB + "%perfnb train net rows --no-display")
    table = perfnb.runs()
    for shown in (repr(table), table._repr_html_()):
        assert "NaN" not in shown and re.search(r"\d m?s\b", shown)
    assert table.wall.dtype == float and "ms" not in repr(table.describe())


def test_each_offered_cell_runs_and_no_secret_is_offered(shell):
    result = run(shell, JOB) or run(shell, f"%%perfnb profile --steps 9\n{LOOP}")
    origin = offers.origin_of(result._record)
    tune, train = (origin.cell(line) for _, line in origin.lines(result._record))
    assert tune == f"%%perfnb tune --steps 9 --allow loading\n{LOOP}"
    assert isinstance(run(shell, tune), perfnb.Tuning) and run(shell, train).kind == "train"
    secret = run(shell, f"%%perfnb profile\npassword = 'hunter22'\n{LOOP}")
    assert offers.origin_of(secret._record).cell("%%perfnb tune") == ""
