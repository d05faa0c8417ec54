"""Installs away from the checkout. tests/views/test_browser.py runs the magic from the wheel."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

import perfnb
from tests.support import installs
from tests.support.jobs import missing

JOB = """
import torch
net = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(16, 3))
loader = [(torch.randn(4, 1, 8, 8), torch.arange(4) % 3) for _ in range(3)]
"""
TRAINING = """
model, loss_fn = net, torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
RUN_CELLS = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in sys.argv[1:]:
    shell.run_cell(cell, store_history=True).raise_error()
print(sys.modules["perfnb"].__path__[0])
"""
MOUNT_READ_ONLY = """
while [ "$1" != -- ]; do mount --bind -o ro "$1" "$1" || exit; shift; done
shift
exec "$@"
"""


def files(package):
    found = (path for path in package.rglob("*") if path.is_file())
    wanted = (path for path in found if "__pycache__" not in path.parts and path.name[0] != ".")
    return {path.relative_to(package): path.read_bytes() for path in wanted}


def test_the_wheel_has_every_file_of_the_package_and_nothing_else(installed):
    assert files(installed.package) == files(installs.ROOT / "perfnb")
    assert [path.name for path in installed.package.parent.glob("*/") if "." not in path.name] == [
        "perfnb"
    ]


def run_the_first_example(environment, folder):
    """The README's cells up to its first cell magic, in IPython, with a small job defined."""
    readme = (installs.ROOT / "README.md").read_text()
    blocks = re.findall(r"^```\w*\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    magics = [block for block in blocks if re.match("%load_ext|%%perfnb", block)]
    last = next(at for at, cell in enumerate(magics) if cell.startswith("%%"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [environment.python, "-c", RUN_CELLS, JOB + TRAINING, *magics[: last + 1]],
        cwd=folder,
        env={**variables, "IPYTHONDIR": str(folder / "ipython")},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines()[-1] == str(environment.package)
    run = perfnb.load("last")
    assert run.status == "finished" and len(run.steps) > 0


def test_the_first_example_runs_from_the_wheel(installed, tmp_path):
    run_the_first_example(installed, tmp_path)


def test_a_git_url_installs_what_the_wheel_does(installed, tmp_path):
    if shutil.which("git") is None:
        missing("needs git")
    from_git = installs.from_git(tmp_path)
    assert files(from_git.package) == files(installed.package)
    run_the_first_example(from_git, tmp_path)
    command = [from_git.folder / "bin" / "perfnb", "runs"]
    assert perfnb.load("last").id in subprocess.check_output(command, cwd=tmp_path, text=True)


@contextmanager
def read_only(*folders):
    """Gives the words that go before a command. Root ignores modes, so it gets private mounts."""
    if os.geteuid() == 0:
        words = ["unshare", "--mount", "sh", "-c", MOUNT_READ_ONLY, "sh", *folders, "--"]
        if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
            missing("as root, needs to make a mount namespace")
        yield words
        return
    subprocess.run(["chmod", "-R", "a-w", *folders], check=True)
    try:
        yield []
    finally:
        subprocess.run(["chmod", "-R", "u+w", *folders], check=True)


@pytest.mark.parametrize("user_folder", ["writable", "read-only"])
def test_the_command_trains_on_a_kernel_from_a_read_only_install(installed, tmp_path, user_folder):
    (user := tmp_path / "user").mkdir()
    (tmp_path / "job.py").write_text(JOB)
    unset = ("NUMBA_CACHE_DIR", "PERFNB_CACHE", "XDG_CACHE_HOME", "PYTHONPATH")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    command = [installed.folder / "bin" / "perfnb", "train", "job.py:net", "job.py:loader"]
    with read_only(installed.folder, *([user] if user_folder == "read-only" else [])) as words:
        subprocess.run(
            [*words, *command, "--kernels", "on", "--device", "cpu"],
            cwd=tmp_path,
            env={**variables, "HOME": str(user)},
            check=True,
        )
    run = perfnb.load("last")
    assert (run.status, len(run.steps)) == ("finished", 3)
    assert run.kernels[["op", "ran"]].values.tolist() == [["max_pool2d", "numba"]]
    assert not any(installed.folder.rglob("*.nbc"))
    assert any(user.rglob("*.nbc")) == (user_folder == "writable")
