import inspect
import re
import sys
from pathlib import Path

import pytest

import perfnb
from perfnb.commands import parsing, words

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = re.compile(r"```python\n(.*?)```", re.DOTALL)
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(PYTHON.findall(page.read_text()))
]
COMMANDS = [
    found
    for page in PAGES
    for block in re.findall(
        r"```(?:sh)?\n(.*?)```", re.sub(PYTHON, "", page.read_text()), re.DOTALL
    )
    for found in re.findall(r"(?:^| )(%{0,2}perfnb) (.*?)\)?$", block, re.MULTILINE)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code):
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(("program", "line"), COMMANDS, ids=[line for _, line in COMMANDS])
def test_a_command_parses(program, line, tmp_path, monkeypatch):
    for folder in ("photos", "data/fashion"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "job.py").write_text("net = loader = dataset = object()")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    variables = dict.fromkeys(("net", "loader", "val_loader"), object()) | {"lr": 0.1, "version": 1}
    name, *rest = words.split(line, variables)
    keywords = parsing.parse(name, rest, program, variables)
    sys.modules.pop("job", None)
    assert bool(keywords) == bool(rest)


def test_every_keyword_of_train_is_on_its_page():
    named = set(re.findall(r"`(\w+)[`=]", (ROOT / "docs/training.md").read_text()))
    assert set(inspect.signature(perfnb.train).parameters) <= named
