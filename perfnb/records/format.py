"""The files of one run folder. docs/run-format.md describes them, and what must never change."""

from __future__ import annotations

import json
import math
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
from perfnb.records.record import GAUGE_COLUMNS, METRIC_COLUMNS, PHASES, STEP_COLUMNS, Record
from perfnb.records.rows import BLOCK_ROWS

VERSION = 1
HEADER = "run.json"
HEADER_DRAFT = f"{HEADER}.new"
ENDINGS = {status: f"ended.{status}" for status in ("finished", "interrupted", "failed")}
"""An empty file of this name gives the status of a run whose last header could not be written."""
_CUT_SHORT = "The disk was full or failed when this run ended, so only its first part is stored."

_TYPES = {
    "name": pa.string(),
    "step": pa.int64(),
    "epoch": pa.int64(),
    "samples": pa.int64(),
    "whole_phase": pa.bool_(),
}
SCHEMAS = {
    stream: pa.schema([(column, _TYPES.get(column, pa.float64())) for column in columns])
    for stream, columns in (
        ("steps", STEP_COLUMNS),
        ("metrics", METRIC_COLUMNS),
        ("gauges", GAUGE_COLUMNS),
    )
}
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
        "sections": record.sections.copy(),
        "stages": record.stages.copy(),
        "ranks": len(record.ranks),
        "waits": record.waits,
        "diagnosed": bool(record.facts),
        "directions": record.bests.directions,
        "rows": {stream: len(getattr(record, stream)) for stream in SCHEMAS},
        "throughput": finite(record.throughput),
        "best": {name: finite(best.value) for name, best in record.bests.items()},
        "owner": owner.this_process(),
        "written": time.time(),
    }
    mask_header(header)
    return json.dumps(header, allow_nan=False).encode()


def encode_rows(record: Record, stream: str, start: int) -> bytes:
    """Rows from `start` on, as one message of an Arrow IPC stream."""
    schema = SCHEMAS[stream]
    columns = []
    for name, values in getattr(record, stream).read(start).items():
        if name == "name":
            columns.append(pa.array([record.metric_names[int(i)] for i in values], pa.string()))
        else:
            columns.append(pa.array(values.astype(schema.field(name).type.to_pandas_dtype())))
    return bytes(pa.record_batch(columns, schema=schema).serialize())


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    run = (
        folder.parent.parent if folder.parent.name == "ranks" and folder.name.isdigit() else folder
    )
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise PerfnbError(
            f"The run folder {folder} is damaged ({type(error).__name__}: {error}); "
            f"restore it, or remove it with `perfnb delete {run.name}`."
        ) from None


def read_header(folder: Path) -> dict[str, Any]:
    """The checked contents of run.json. The folder's name is the id, so a copy is its own run."""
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
        header["rows"] = {stream: int(header["rows"][stream]) for stream in SCHEMAS}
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
        for stream in SCHEMAS:
            table = _read_stream(
                stream_path(folder, stream), header["rows"][stream], header["whole"]
            )
            if table is None:
                continue
            columns = []
            for name in SCHEMAS[stream].names:
                column = table[name].combine_chunks()
                if name == "name":
                    encoded = column.dictionary_encode()
                    record.metric_names = list(map(mask_label, encoded.dictionary.to_pylist()))
                    column = encoded.indices
                columns.append(column.to_numpy(zero_copy_only=False))
            for start in range(0, len(table), BLOCK_ROWS):
                rows = np.column_stack([column[start : start + BLOCK_ROWS] for column in columns])
                getattr(record, stream).extend(rows)
        for _, steps in record.steps.chunks():
            record.samples += int(steps["samples"].sum())
            record.step_seconds += float(steps["wall"].sum())
        record.sampled = [int(step) for step in header.get("sampled", ())]
        record.sections = dict(header.get("sections", {}))
        record.stages = dict(header.get("stages", {}))
        record.waits = dict(header.get("waits", {}))
        record.ranks = [read_record(rank_path(folder, r)) for r in range(header.get("ranks", 0))]
        if header.get("diagnosed"):
            diagnosis_file.decode((folder / diagnosis_file.NAME).read_bytes(), record)
        record.kernels = {tuple(use): calls for *use, calls in header.get("kernels", ())}
        record.bests = Bests(header["directions"])
        for mean in record.phase_means():
            record.bests.offer(*mean)
        mask_record(record)
    return record


def _read_stream(path: Path, rows: int, is_whole: bool) -> pa.Table | None:
    """The first `rows` rows. Whatever follows was written after the header, and may be torn."""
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
