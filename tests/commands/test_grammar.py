import inspect

import pytest

import perfnb
from perfnb import PerfnbError
from perfnb.commands import parsing, words
from perfnb.commands.grammar import COMMANDS

NET = object()
VARIABLES = {"lr": 0.003, "net": NET, "nets": [NET], "title": "two words", "config": {"a b": 4}}


def parse(line, namespace=VARIABLES):
    namespace = dict(namespace)
    return parsing.parse("train", words.split(line, namespace), "%perfnb", namespace)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('--name="a b c"', {"name": "a b c"}),
        ("--name 'a \"b\" {c} $d'", {"name": 'a "b" {c} $d'}),
        (r"--name C:\data\cats", {"name": r"C:\data\cats"}),
        (r'--name "C:\my data\"', {"name": "C:\\my data\\"}),
        ("--lr {lr}", {"lr": 0.003}),
        ("--lr=$lr", {"lr": 0.003}),
        ("--lr {lr * 2} --epochs {config['a b']}", {"lr": 0.006, "epochs": 4}),
        ("--name $title", {"name": "two words"}),
        ('--name "lr {lr:.0e}, {{x}} $5"', {"name": "lr 3e-03, {x} $5"}),
        ("--name =1+1  # --epochs 3", {"name": "=1+1"}),
        ("--loss={nets[0]} --seed={None}", {"loss": NET, "seed": None}),
        ('--directions {"f1": "max"}', {"directions": {"f1": "max"}}),
        ("--name net", {"name": "net"}),
        ("--plain net", {"plain": True, "model": NET}),
        ("{nets[0]} --epochs 2 digits", {"model": NET, "epochs": 2, "data": "digits"}),
        (
            "--prefetch off --no-cache --kernels auto",
            {"prefetch": False, "cache": False, "kernels": "auto"},
        ),
        ("--prefetch 4 --kernels --no-val", {"prefetch": 4, "kernels": True, "val": False}),
        ("--directions f1=max,error=min", {"directions": {"f1": "max", "error": "min"}}),
    ],
)
def test_lines_are_taken_as_meant(line, expected):
    assert parse(line) == expected


def test_a_variable_comes_before_a_built_in_name_and_that_before_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    (tmp_path / "net.npz").touch()
    assert parse("mlp digits", {"mlp": 1, "digits": 2}) == {"model": 1, "data": 2}
    assert parse("mlp data", {"data": 2})["data"] == 2
    assert parse("mlp net.npz")["data"] == "net.npz"
    assert (
        parse("mlp ~/data")
        == parse("mlp $HOME/data")
        == {"model": "mlp", "data": str(tmp_path / "data")}
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nett", "'nett' is not a variable.*Did you mean 'net'"),
        ("--lr {lrr}", "no variable 'lrr'.*Did you mean 'lr'"),
        ("--name $titel", "Did you mean 'title'"),
        ("--epochz 3", "no flag --epochz.*Did you mean '--epochs'"),
        ("--batch_size=3", "Did you mean '--batch-size'"),
        ("--epochs", "expected one argument"),
        ("--epochs many", "whole number"),
        ("--lr lr", "give {lr}"),
        ("--name it's", "not closed"),
        ("--name {a b}", "not a Python expression"),
        (r"mlp C:\data\cats", r"'C:\\data\\cats' is not .* an existing path"),
        ("mlp digits extra", "extra"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(PerfnbError, match=message):
        parse(line)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_arguments_are_its_functions_keywords(name):
    function = "import_trace" if name == "import" else name
    keywords = inspect.signature(getattr(perfnb, function)).parameters
    # Lists of words are `compare`'s runs, and the script that is `profile`'s block.
    flags = [a.keyword for a in COMMANDS[name].arguments if a.keyword not in ("refs", "script")]
    assert flags == [keyword for keyword in keywords if keyword not in ("baseline", "others")]
