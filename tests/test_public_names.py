import subprocess
import sys

import perfnb


def test_every_public_name_is_exported_and_opens():
    names = {}
    exec("from perfnb import *", names)
    assert {"Run", "images", "kernels", "mark_step", "train"} <= names.keys() <= set(dir(perfnb))
    assert all(names[name].__name__.rpartition(".")[2] == name for name in perfnb.__all__)


def test_importing_the_package_loads_none_of_its_modules():
    code = "import sys, perfnb; print([m for m in sys.modules if m.startswith('perfnb.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
