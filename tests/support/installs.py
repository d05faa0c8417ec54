"""perfnb as a user gets it: built into a wheel, and installed away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def copy_sources(target):
    """Building writes beside the sources, and would pack what an earlier build left there."""
    litter = shutil.ignore_patterns(".*", "__pycache__")
    for name in ("benchmarks", "binder", "notebooks", "perfnb", "tests"):
        shutil.copytree(ROOT / name, Path(target, name), ignore=litter)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, target)
    return target


def pip(python, command, *arguments):
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([python, "-m", "pip", command, *offline, *arguments], check=True)


class Environment:
    """A virtual environment that borrows this one's packages, so that torch is installed once.

    The `.pth` files in a borrowed folder are not read, so an editable perfnb stays out of sight.
    """

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.package = site / "perfnb"

    def install(self, requirement):
        pip(self.python, "install", "--ignore-installed", requirement)
        return self


def from_wheel(folder):
    pip(sys.executable, "wheel", "--wheel-dir", folder, copy_sources(folder / "sources"))
    (wheel,) = folder.glob("*.whl")
    shutil.rmtree(folder / "sources")
    return Environment(folder / "env").install(wheel)


def from_git(folder):
    sources = copy_sources(folder / "sources")
    # A git hook that runs the tests sets variables that would point git at the checkout.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables["GIT_CONFIG_GLOBAL"] = os.devnull
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Sources"]):
        subprocess.run([*git, *arguments], cwd=sources, env=variables, check=True)
    return Environment(folder / "env").install(f"git+{sources.as_uri()}")
