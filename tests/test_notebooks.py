"""The shipped notebooks, each on one thread as on Binder. No test depends on who wins a race."""

import re
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import perfnb

FOLDER = Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


@each_notebook
def test_it_is_clean_public_and_linked(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert set(re.findall(r"\bperfnb\.(\w+)", code)) <= set(perfnb.__all__)
    assert not re.search(r"from perfnb\.|\._[a-z]", code)
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", prose)
    assert [link for link in links if not (FOLDER / link).exists()] == []
    assert path.stem == "tour" or f"({path.name})" in (FOLDER / "tour.ipynb").read_text()


@each_notebook
def test_it_runs_and_ends_in_a_measured_speed_up(path, tmp_path, monkeypatch):
    if path.stem == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    content = nbformat.read(path, as_version=4)
    NotebookClient(content, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [cell.outputs for cell in content.cells if cell.cell_type == "code"]
    assert [part.text for parts in outputs for part in parts if part.get("name") == "stderr"] == []
    verdict = outputs[-1][-1].data["text/plain"]
    assert re.search(r"\d× .* (faster|slower|equivalent|inconclusive)", verdict), verdict
    assert set(perfnb.runs().status) == {"finished"}
