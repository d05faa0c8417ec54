"""Drives the CUDA code with CPU tensors. Each mode needs its own process, and prints JSON.

python -m tests.support.cuda_without_gpu simulate    (with NUMBA_ENABLE_CUDASIM=1)
python -m tests.support.cuda_without_gpu assemble PTXAS
"""

import json
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from perfnb.kernels import backends, gpu
from tests.support.kernel_checks import device_cases

ARCHITECTURES = ((7, 5), (8, 0), (9, 0))


def simulate():
    """Each case's traceback, or None."""
    gpu.GRID.threads, gpu.GRID.blocks = 8, 3
    failures = {}
    for name, case in device_cases("cpu").items():
        try:
            case()
            failures[name] = None
        except Exception:  # noqa: BLE001 - the test reports it under the case's name
            failures[name] = traceback.format_exc()
    return failures


def _launches():
    """Every kernel that the cases launch, with the types of its launcher's own arguments."""
    from numba.cuda.typing.typeof import typeof

    seen = {}

    def note(kernel, blocks, *args):
        types = tuple(typeof(gpu._as(a, torch.Tensor.numpy)) for a in args)
        seen[kernel.py_func, types] = None

    gpu.launch = note
    torch.testing.assert_close = lambda *args, **options: None  # nothing is computed
    torch.equal = lambda *args: True
    for case in device_cases("cpu").values():
        case()
    return list(seen)


def _control(x):
    x[0] *= 0.3


def assemble(ptxas):
    """What ptxas says of each kernel on each architecture, after a control that uses float64."""
    from numba.cuda import dispatcher
    from numba.cuda.typing.typeof import typeof

    reports = []
    launches = [(_control, (typeof(np.zeros(1, np.float32)),)), *_launches()]
    for cc in ARCHITECTURES:
        dispatcher.get_current_device = lambda cc=cc: SimpleNamespace(compute_capability=cc)
        for function, types in launches:
            ptx, _ = gpu.cuda.compile_ptx(function, types, cc=cc)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "k.ptx").write_text(ptx)
                command = [ptxas, "-v", f"-arch=sm_{cc[0]}{cc[1]}", "k.ptx"]
                log = subprocess.run(
                    command, cwd=folder, capture_output=True, text=True, check=True
                )
            sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log.stderr)
            reports.append(
                {
                    "kernel": f"{function.__module__}.{function.__name__}",
                    "types": str(types),
                    "cc": cc,
                    "stack_and_spills": [int(size) for size in sizes],
                    "float64": ".f64" in ptx,
                    "shared": ".shared" in ptx,
                }
            )
    return reports


if __name__ == "__main__":
    backends.device_kind = lambda x: "cuda"
    print(json.dumps({"simulate": simulate, "assemble": assemble}[sys.argv[1]](*sys.argv[2:])))
