"""`perfnb.export`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import pandas as pd

from perfnb.analysis.compare import bench_times
from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.tune_result import Tuning
from perfnb.api import screen
from perfnb.errors import PerfnbError, one_of
from perfnb.records import format, store, user_files
from perfnb.records.exports import KINDS, tables, tensorboard, trace
from perfnb.records.record import Record
from perfnb.records.run import Run

_BY_SUFFIX = {f".{kind}": kind for kind in ("html", "csv", "parquet")}
_BY_SUFFIX |= {".json": "trace", ".htm": "html"}


def export(
    ref: str | Run | Tuning | Comparison,
    path: str | os.PathLike[str] = ".",
    *,
    to: str | None = None,
) -> Path:
    """Write a run in another tool's format, and return the file or folder that holds it.

    Args:
        ref: A run's id, a unique prefix of that, its name or `"last"`; or the result of `train`,
            `profile`, `tune` or `bench`.
        path: A file, or a folder in which the run gets a file or folder named after it; by default
            the working folder. An earlier export is replaced unless it has been changed since.
            No other file is.
        to: `"tensorboard"`, `"trace"` (Chrome trace JSON, for Perfetto), `"html"`, `"csv"` or
            `"parquet"`. By default the suffix of `path` decides.
    """
    target = user_files.as_path("path", path)
    _refuse_a_file_as_ref(ref, to)
    by_suffix = _BY_SUFFIX.get(target.suffix.lower())
    kind = by_suffix if to is None else to
    if kind is None:
        raise PerfnbError(
            f"The path {str(target)!r} does not say which format to write; give `to` as one of "
            f"{', '.join(KINDS)}."
        )
    one_of("to", kind, KINDS)
    is_folder = os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep))
    if not is_folder and by_suffix not in (None, kind):
        raise PerfnbError(f"{target} is named as {by_suffix}, not {kind}; change one of the two.")
    record = _record(ref)
    if kind in ("tensorboard", "trace") and bench_times.is_benchmark(record):
        raise PerfnbError(
            f"Run {record.id} holds timed rounds, not the steps that {kind} shows; export it as "
            "html, csv or parquet."
        )
    is_folder |= by_suffix is None and kind not in ("html", "trace")
    user_files.check_folder(target if is_folder else target.parent)
    try:
        return _write(record, target, kind, is_folder)
    except OSError as error:
        raise user_files.cannot_write(target, error) from None


def _refuse_a_file_as_ref(ref: object, to: str | None) -> None:
    if not isinstance(ref, str) or Path(ref).suffix.lower() not in _BY_SUFFIX:
        return
    if not any(header["name"] == ref for header in store.scan()[0]):
        words = shlex.join(["last", ref, *(["--to", str(to)] if to else [])])
        raise PerfnbError(
            f"{ref!r} names no run, and the run comes before the file; for the newest, write "
            f"`perfnb export {words}`."
        )


def _record(ref: str | Run | Tuning | Comparison) -> Record:
    """Prefer a result's own record, which is whole even if the store could not be written."""
    if isinstance(ref, Run | Tuning):
        return ref._record
    if not isinstance(ref, Comparison):
        return format.read_record(store.find(ref))
    if isinstance(ref._source, Record):
        return ref._source
    raise PerfnbError("A comparison holds several runs; export each, or use compare's html.")


def _write(record: Record, target: Path, kind: str, is_folder: bool) -> Path:
    if kind == "tensorboard":
        return tensorboard.write(record, target)
    if kind in ("csv", "parquet"):
        found, main = _tables(record)
        if is_folder:
            return tables.write_all(found, target / record.file_stem, kind)
        return tables.write_one(found, target, kind, main)
    suffix = "html" if kind == "html" else "json"
    file = target / f"{record.file_stem}.{suffix}" if is_folder else target
    if kind == "html":
        from perfnb.views.report import page

        tuning = screen.stored_tuning(record) if record.kind == "tune" else None
        return user_files.write_page(file, page.render(record, tuning))
    pieces = map(str.encode, trace.encode(record))
    user_files.write({file: lambda stream: stream.writelines(pieces)})
    return file


def _tables(record: Record) -> tuple[tables.Tables, str]:
    """Return all the run's tables, and the name of the one to write to a single file."""
    found = tables.of_run(record)
    if record.kind == "tune":
        return found | {"changes": Tuning(record).table}, "changes"
    if not bench_times.is_benchmark(record):
        return found, "steps"
    timed = [
        (case, member.name, at, seconds)
        for case, members in bench_times.read_cases(record).items()
        for member in members
        for at, seconds in enumerate(member.times, 1)
    ]
    found["rounds"] = pd.DataFrame(timed, columns=["case", "name", "round", "seconds"]).dropna()
    return found | {"verdicts": Comparison(record).table}, "rounds"
