"""Tab and help, in a real IPython shell."""

import re
import subprocess
import sys

import IPython
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.completer import provisionalcompleter

from perfnb.commands import completion, help, parsing, words
from perfnb.commands.grammar import COMMANDS
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter

VARIABLES = """
import torch
net, criterion, rate = torch.nn.Linear(2, 3), torch.nn.MSELoss(), 0.1
loader = torch.utils.data.DataLoader([1])
opt = torch.optim.SGD(net.parameters(), rate)
ways = {"a": list}
class Touchy:
    def __getattribute__(self, name): raise AssertionError(name)
touchy = Touchy()
"""


def tab(shell, cell):
    """Each cell that taking an offer would give."""
    with provisionalcompleter():
        offers = list(shell.Completer.completions(cell, len(cell)))
    return [cell[: offer.start] + offer.text for offer in offers]


def test_tab_offers_what_fits(shell, tmp_path, monkeypatch):
    shell.run_cell(VARIABLES)
    shell.run_line_magic("reload_ext", "perfnb")
    (tmp_path / "here" / "my photos" / "cats").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    (tmp_path / "here" / "job.py").touch()
    StoreWriter(store.home()).close(Record("wide net", id="abcd1234"))
    cases = {
        ("%perfnb ", ""): list(COMMANDS),
        ("%%perfnb ", ""): ["train", "profile", "tune", "bench"],
        ("x = 1\nif x:\n    run = %perfnb ", "tr"): ["train"],
        ("%perfnb train ", "--batch-"): ["--batch-size"],
        ("%perfnb train --steps 3 ", "--st"): ["--step"],
        ("%perfnb train ", "--no-c"): [
            "--no-cache",
            "--no-channels-last",
            "--no-cudnn-benchmark",
            "--no-compile",
        ],
        ("%perfnb train --plain ", "ne"): ["net"],
        ("%perfnb train --lr {rate * 2} net ", ""): ["loader", "digits", "job.py", "'my photos/'"],
        ("%perfnb train net ", "'my photos/'c"): ["'my photos/cats/'"],
        ("%perfnb train --optimizer ", ""): ["opt", "adam", "adamw", "sgd"],
        ("%perfnb train --loss ", "c"): ["criterion"],
        ("%perfnb tune --precision=", "b"): ["bfloat16"],
        ("%perfnb train --scheduler-interval ", ""): ["auto", "step", "epoch"],
        ("%perfnb train --prefetch ", ""): ["auto", "off"],
        ("%perfnb train --kernels ", "a"): ["auto"],
        ("%perfnb train --sweep ", "batch"): ["batch-size=", "batched-fetch="],
        ("%perfnb bench ", "k"): ["kernels"],
        ("%perfnb bench ", "w"): ["ways"],
        ("%perfnb show ", ""): ["last", "'wide net'"],
        ("%perfnb compare last ", '"wide n'): ['"wide net"'],
        ("%perfnb delete ", "ab"): ["abcd1234"],
        ("%perfnb export last --to ", "t"): ["tensorboard", "trace"],
        ("%perfnb export last --to csv ", "m"): ["'my photos/'"],
        ("%%perfnb profile ", "--op"): ["--ops"],
        ("%%perfnb train ", "--s"): ["--steps", "--seconds"],
        ("%perfnb train net ", "--se"): ["--seed"],
        ("%%perfnb tune --allow ", "p"): ["precision"],
        ("%perfnb tune --allow ", "loading,c"): ["loading,compile"],
        ("%perfnb tune --seconds 5 ", "jo"): ["job.py"],
        ("%perfnb bench job.py ", "jo"): ["job.py"],
    }
    if IPython.version_info < (8, 6):  # it adds Jedi's names, and splits words at quotes
        shell.Completer.use_jedi = False
        cases = {k: offers for k, offers in cases.items() if not (k[1] and " " in offers[0])}
    for (before, typed), offers in cases.items():
        assert tab(shell, before + typed) == [before + offer for offer in offers]
    models = tab(shell, "%perfnb train ")
    assert models[:2] == ["%perfnb train net", "%perfnb train convnet"]


def test_elsewhere_tab_is_ipythons_own(shell):
    shell.run_cell("learning_rate = 1")
    shell.Completer.use_jedi = False
    for before in ("%perfnb train --lr {", "%%perfnb profile\nx = ", "print("):
        assert f"{before}learning_rate" in tab(shell, f"{before}learning_r")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_offered(name):
    command = COMMANDS[name]
    flags = command.flags | (command.on_code or command).flags
    assert [word for word, _ in completion.complete(f"%perfnb {name} -", {})[1]] == [
        *flags,
        "--help",
    ]


@given(st.text(" a'\"{}$#\\=", min_size=1), st.sampled_from(["", "'", '"']))
def test_an_offer_is_read_back_as_it_was_meant(text, typed):
    assert words.split(words.quoted(text, typed), {}) == [text]


@given(st.sampled_from(list(COMMANDS)), st.text(" -=/~'\"{}$#\\\0ao"))
def test_any_line_can_be_completed(name, rest):
    line = f"%perfnb {name} {rest}"
    assert line.endswith(completion.complete(line, {1: None})[0])


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_parse(name, shell, capsys):
    assert shell.run_cell(f"%perfnb {name} --help").success
    lines = re.findall(r"^  (%%?perfnb) (.*)", capsys.readouterr().out, re.MULTILINE)
    namespace = {"net": object(), "loader": [], "ways": {}}
    for program, line in lines:
        command, *rest = words.split(line, namespace)
        assert name in ("", command)
        parsing.parse(command, rest, program, namespace)
    assert lines and "%perfnb" not in help.examples(name, "perfnb") + help.overview("perfnb")


def test_loading_the_extension_help_and_tab_import_nothing_heavy(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    code = (
        "import sys, IPython; shell = IPython.InteractiveShell.instance()\n"
        "assert shell.run_cell('%load_ext perfnb\\n%perfnb train --help').success\n"
        "assert 'mlp' in shell.complete('', '%perfnb train m', 15)[1]; print(*sys.modules)"
    )
    loaded = set(
        subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    )
    heavy = {"torch", "numba", "numpy", "pandas", "pyarrow", "scipy", "bokeh", "ipywidgets"}
    assert "perfnb.magics" in loaded and not heavy & loaded
