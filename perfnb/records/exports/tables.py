"""A run's tables as CSV or Parquet files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import astuple, fields
from functools import partial
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from perfnb.errors import PerfnbError
from perfnb.records import user_files
from perfnb.records.diagnosis import Finding
from perfnb.records.record import Record
from perfnb.records.run import Run

Tables = dict[str, pd.DataFrame]

_FORMULA_STARTS = ("=", "+", "-", "@")


def of_run(record: Record) -> Tables:
    """Return all of a run's tables. A new DataFrame property of `Run` is found automatically."""
    run = Run(record)
    tables = {"run": pd.DataFrame([{k: _encodable(v) for k, v in _summary(run).items()}])}
    for name, member in vars(Run).items():
        if isinstance(member, property) and isinstance(table := getattr(run, name), pd.DataFrame):
            tables[name] = table
    tables["breakdown"] = run.breakdown.rename_axis("phase").to_frame()
    columns = [field.name for field in fields(Finding)]
    findings = [list(map(_encodable, astuple(finding))) for finding in record.findings]
    tables["findings"] = pd.DataFrame(findings, columns=columns)
    if record.ranks:
        steps = {at: Run(rank).steps for at, rank in enumerate(record.ranks)}
        tables["rank_steps"] = pd.concat(steps, names=["rank"])
    return tables


def _encodable(value: Any) -> Any:
    """Make a cell storable: nested values become JSON, and text loses any surrogates."""
    is_too_wide = isinstance(value, int) and value.bit_length() > 63
    if is_too_wide or isinstance(value, dict | list | tuple):
        return json.dumps(value)
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _summary(run: Run) -> dict[str, Any]:
    row = {name: getattr(run, name) for name in ("id", "name", "kind", "status", "error")}
    row |= {"started": run.started.isoformat(), "wall": run.wall, "throughput": run.throughput}
    for group in ("config", "environment", "notes"):
        row |= {f"{group}.{key}": value for key, value in getattr(run, group).items()}
    return row


def write_all(tables: Mapping[str, pd.DataFrame], folder: Path, kind: str) -> Path:
    filled = {folder / f"{name}.{kind}": _flat(t) for name, t in tables.items() if not t.empty}
    user_files.write({path: partial(_WRITERS[kind], table) for path, table in filled.items()})
    return folder


def write_one(tables: Mapping[str, pd.DataFrame], path: Path, kind: str, main: str) -> Path:
    """Write the table that the file is named after, or else `main`."""
    name = path.stem if path.stem in tables.keys() - {"run"} else main
    if tables[name].empty:
        filled = ", ".join(name for name, table in tables.items() if not table.empty)
        raise PerfnbError(f"This run has no {name}; export to a folder for what it has: {filled}.")
    user_files.write({path: partial(_WRITERS[kind], _flat(tables[name]))})
    return path


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    return table.reset_index(drop=table.index.names == [None], allow_duplicates=True)


def _no_formula(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a cell."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _write_csv(table: pd.DataFrame, file: IO[bytes]) -> None:
    table = table.rename(columns=_no_formula)
    for at, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            table.isetitem(at, table.iloc[:, at].astype(object).map(_no_formula).to_numpy())
    # With this line ending, a lone carriage return in a cell is quoted too.
    table.to_csv(file, index=False, lineterminator="\r\n", errors="replace")


def _write_parquet(table: pd.DataFrame, file: IO[bytes]) -> None:
    # A metric that is named `epoch` repeats the index's name.
    repeated = zip(table.columns, table.columns.duplicated(), strict=True)
    names = [f"{name}.1" if again else name for name, again in repeated]
    converted = pa.Table.from_pandas(table.set_axis(names, axis=1), preserve_index=False)
    pq.write_table(converted.replace_schema_metadata({"perfnb": user_files.CHECKSUM}), file)


_WRITERS = {"csv": _write_csv, "parquet": _write_parquet}
