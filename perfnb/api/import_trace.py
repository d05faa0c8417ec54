"""`perfnb.import_trace`: a torch.profiler trace becomes a stored run."""

from __future__ import annotations

import os
import re
from pathlib import Path

from perfnb.analysis.findings import diagnose
from perfnb.analysis.trace.imported import as_record
from perfnb.api import screen
from perfnb.errors import PerfnbError
from perfnb.records import store
from perfnb.records.imports import kineto
from perfnb.records.record import Record
from perfnb.records.run import Run
from perfnb.records.writer import StoreWriter


def import_trace(path: str | os.PathLike[str], *, name: str | None = None) -> Run:
    """Store a torch.profiler trace as a run of kind `trace`, and return the run.

    `path` is a file from `export_chrome_trace` or `tensorboard_trace_handler`, plain or gzipped,
    with up to 1 GB of JSON. The run's `name` is by default the file's. `perfnb.show` displays it.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise PerfnbError(f"path is {path!r:.60}; give the path of a torch.profiler trace.")
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise PerfnbError(f"name is {name!r:.60}; give some text, or leave it out.")
    file = Path(os.path.expanduser(path))
    stem = re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?$", "", file.name)
    record = as_record(kineto.read(file), name or stem or "trace", file.name)
    record.findings = diagnose(record)
    _write_fixes(record)
    StoreWriter(store.home()).close(record)
    return screen.as_result(Run(record), shown=False)


def _write_fixes(record: Record) -> None:
    if not any(finding.speedups or "YOUR_" in finding.fix for finding in record.findings):
        return
    import torch  # only here, since it takes longer than most traces do

    from perfnb.speedups.registry import with_fix
    from perfnb.speedups.target import Target

    on_gpu = record.trace is not None and record.trace.gpus
    target = Target(device=torch.device("cuda" if on_gpu else "cpu"))
    record.findings = [with_fix(finding, target, in_train=False) for finding in record.findings]
