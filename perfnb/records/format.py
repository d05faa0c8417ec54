"""The files of one run folder. docs/run-format.md describes them, and what must never change."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from perfnb.errors import PerfnbError
from perfnb.records import diagnosis_file, owner
from perfnb.records.best import Bests
from perfnb.records.masking.fields import mask_header, mask_record
from perfnb.records.masking.text import mask_label
from perfnb.records.record import PHASES, Record

VERSION = 1
HEADER = "run.json"
HEADER_DRAFT = f"{HEADER}.new"
ENDINGS = {status: f"ended.{status}" for status in ("finished", "interrupted", "failed")}
"""An empty file of this name gives the status of a run whose last header could not be written."""
_CUT_SHORT = "The disk was full or failed when this run ended, so only its first part is stored."

STREAMS = ("steps", "metrics", "gauges")
_TYPES = {
    "steps": {"epoch": "int64", "samples": "int64"},
    "metrics": {"name": "string", "step": "int64", "epoch": "int64", "whole_phase": "bool"},
    "gauges": {"step": "int64"},
}
"""Any other column is float64."""
_PLAIN_FIELDS = {
    "name": str,
    "kind": str,
    "status": str,
    "error": str | None,
    "config": dict,
    "environment": dict,
    "notes": dict,
    "planned_steps": int | None,
    "planned_epochs": int | None,
    "seconds": dict,
}
_OPTIONAL_DICTS = ("sections", "stages", "waits")


def stream_path(folder: Path, stream: str) -> Path:
    return folder / f"{stream}.arrows"


def rank_path(folder: Path, rank: int) -> Path:
    return folder / "ranks" / str(rank)


def encode_header(record: Record) -> bytes:
    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    header = {
        "format": VERSION,
        "id": record.id,
        "started": record.started.isoformat(),
        **{name: getattr(record, name) for name in _PLAIN_FIELDS},
        "kernels": [[*use, calls] for use, calls in record.kernels.copy().items()],
        "sampled": record.sampled,
        "may_end_sooner": record.may_end_sooner,
        **{name: getattr(record, name).copy() for name in _OPTIONAL_DICTS},
        "ranks": len(record.ranks),
        "diagnosed": bool(record.facts),
        "directions": record.bests.directions,
        "rows": {stream: len(getattr(record, stream)) for stream in STREAMS},
        "throughput": finite(record.throughput),
        "best": {name: finite(best.value) for name, best in record.bests.items()},
        "owner": owner.describe(os.getpid()),
        "written": time.time(),
    }
    mask_header(header)
    return json.dumps(header, allow_nan=False).encode()


def rows_from(record: Record, stream: str, start: int) -> pa.RecordBatch:
    columns = getattr(record, stream).read(start)
    for name, kind in _TYPES[stream].items():
        values = pa.array(columns[name].astype(np.int64))
        is_name = kind == "string"
        columns[name] = (
            pa.array(record.metric_names, kind).take(values) if is_name else values.cast(kind)
        )
    return pa.record_batch(columns)


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    is_rank = folder.parent.name == "ranks" and folder.name.isdigit()
    run = folder.parent.parent if is_rank else folder
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise PerfnbError(
            f"The run folder {folder} is damaged ({type(error).__name__}: {error}); "
            f"restore it, or remove it with `perfnb delete {run.name}`."
        ) from None


def read_header(folder: Path) -> dict[str, Any]:
    """Read and check run.json. The folder's name is the id, so a copied run is a new one."""
    with _naming_damage(folder):
        header: dict[str, Any] = json.loads((folder / HEADER).read_bytes())
        if header["format"] > VERSION:
            raise PerfnbError(
                f"The run in {folder} has format {header['format']}, and this perfnb reads up to "
                f"{VERSION}; upgrade perfnb to open it."
            )
        if "kind" not in header:
            header["kind"] = _kind_of_old_run(header["config"])
        for name, kind in {**_PLAIN_FIELDS, "best": dict, "throughput": float | None}.items():
            if not isinstance(header[name], kind):
                raise TypeError(f"{name} is {header[name]!r}")
        header["id"] = folder.name
        header["started"] = datetime.fromisoformat(header["started"]).astimezone()
        header["seconds"] = {phase: float(header["seconds"][phase]) for phase in PHASES}
        header["rows"] = {stream: int(header["rows"][stream]) for stream in STREAMS}
        header["whole"] = header["status"] not in ("running", "crashed")
        if header["status"] == "running":
            header["status"] = _status_without_last_header(folder, header)
            if header["status"] in ENDINGS:
                header["notes"]["store"] = _CUT_SHORT
        mask_header(header)
    return header


def _kind_of_old_run(config: dict[str, Any]) -> str:
    """Derive the kind of a run that was stored before run.json stated it."""
    marks = {"tuning": "tune", "suite": "bench", "profile": "profile"}
    return next((kind for key, kind in marks.items() if key in config), "train")


def _status_without_last_header(folder: Path, header: dict[str, Any]) -> str:
    for status, name in ENDINGS.items():
        if (folder / name).exists():
            return status
    return "running" if owner.alive(header["owner"], header["written"]) else "crashed"


def read_record(folder: Path) -> Record:
    header = read_header(folder)
    with _naming_damage(folder):
        record = Record(**{name: header[name] for name in ("id", "started", *_PLAIN_FIELDS)})
        for stream, rows in header["rows"].items():
            if table := _read_stream(stream_path(folder, stream), rows, header["whole"]):
                _add_rows(record, stream, table)
        totals = record.steps.totals()
        record.samples, record.step_seconds = int(totals["samples"]), totals["wall"]
        record.sampled = [int(step) for step in header.get("sampled", ())]
        record.may_end_sooner = bool(header.get("may_end_sooner"))
        for name in _OPTIONAL_DICTS:
            setattr(record, name, dict(header.get(name, {})))
        record.ranks = [read_record(rank_path(folder, r)) for r in range(header.get("ranks", 0))]
        if header.get("diagnosed"):
            diagnosis_file.decode((folder / diagnosis_file.NAME).read_bytes(), record)
        record.kernels = {tuple(use): calls for *use, calls in header.get("kernels", ())}
        record.bests = Bests(header["directions"])
        for mean in record.phase_means():
            record.bests.offer(*mean)
        mask_record(record)
    return record


def _add_rows(record: Record, stream: str, table: pa.Table) -> None:
    """Add the table's rows. Gauges may have any columns; other streams keep those that we know."""
    rows, columns = getattr(record, stream), {}
    for name in table.column_names if stream == "gauges" else rows.columns:
        column = table[name].combine_chunks()
        if (stream, name) == ("metrics", "name"):
            encoded = column.dictionary_encode()
            record.metric_names = list(map(mask_label, encoded.dictionary.to_pylist()))
            column = encoded.indices
        columns[name] = column.to_numpy(zero_copy_only=False)
    rows.add(columns)


def _read_stream(path: Path, rows: int, is_whole: bool) -> pa.Table | None:
    """Read the first `rows` rows. Any more were written after the header, and may be torn."""
    batches, found = [], 0
    try:
        if rows:
            reader = pa.ipc.open_stream(path.read_bytes())
            while found < rows:
                batches.append(reader.read_next_batch())
                found += batches[-1].num_rows
    except (StopIteration, OSError, pa.ArrowException) as error:
        # A power cut or a copy in mid-run can leave the streams behind the header.
        if is_whole:
            raise ValueError(f"{path.name} holds {found} of its {rows} rows") from error
    if not batches:
        return None
    table = pa.Table.from_batches(batches).slice(0, rows)
    table.validate(full=True)
    return table
