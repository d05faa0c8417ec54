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
    seen = {}

    def note(kernel, blocks, *args):
        seen[kernel, gpu.signature(gpu.kinds_of(args))] = None

    gpu.launch = note
    torch.testing.assert_close = lambda *args, **options: None  # nothing is computed
    torch.equal = lambda *args: True
    for case in device_cases("cpu").values():
        case()
    return list(seen)


def _control(x, n):
    x[n[0] // n[1]] *= 0.3


def assemble(ptxas):
    """What ptxas says of each kernel on each architecture, after a control that uses 64 bits."""
    from numba.cuda import dispatcher

    reports, oldest = [], ARCHITECTURES[0]
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=oldest)
    control = _control, gpu.signature((torch.float32, torch.int64))
    for function, types in [control, *_launches()]:
        ptx, _ = gpu.cuda.compile_ptx(function, types, cc=oldest)
        for cc in ARCHITECTURES:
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
                    "registers": int(re.search(r"Used (\d+) registers", log.stderr)[1]),
                    "float64": ".f64" in ptx,
                    "division64": bool(re.search(r"\b(div|rem)\.[su]64", ptx)),
                    "calls": "call.uni" in ptx,
                    "shared": ".shared" in ptx,
                }
            )
    return reports


if __name__ == "__main__":
    backends.device_kind = lambda x: "cuda"
    print(json.dumps({"simulate": simulate, "assemble": assemble}[sys.argv[1]](*sys.argv[2:])))
