"""The last step of .ci/binder: visit the environment that it built, as a user of Binder would."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.support.lab import PANEL, running_lab


def visit(scratch, folder):
    def compiled():
        return set(scratch.glob("env/lib/*/site-packages/perfnb/**/*.nbc"))

    before = compiled()
    os.environ.update(PERFNB_HOME=str(folder / "runs"), PERFNB_CACHE=str(folder / "cache"))
    with running_lab(folder, server_python=scratch / "env/bin/python") as lab:
        shutil.copytree(scratch / "repo/notebooks", lab.root / "notebooks")
        shutil.copytree(scratch / "workspaces", lab.workspaces, dirs_exist_ok=True)
        lab.open_workspace()
        assert lab.page.evaluate(f"{PANEL}.context.path") == "notebooks/tour.ipynb"
        began = time.monotonic()
        lab.run_all()
        lab.page.locator('.perfnb-live [data-chart="loss"] canvas').first.wait_for()
        lab.page.screenshot(path=scratch / "tour.png")
        lab.wait(300)
        cells = [c for c in lab.save("notebooks/tour.ipynb").cells if c.cell_type == "code"]
        errors = [o for cell in cells for o in cell.outputs if o.output_type == "error"]
        assert errors == [] and all(cell.execution_count for cell in cells), errors
        assert lab.errors == [] and lab.outside_requests == [], (lab.errors, lab.outside_requests)
        print(cells[-1].outputs[-1].data["text/plain"])
        print(f"The tour opened first, and ran in {time.monotonic() - began:.0f} s.")
    assert before and compiled() == before, "postBuild did not compile all the tour's kernels"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        visit(Path(sys.argv[1]), Path(folder))
