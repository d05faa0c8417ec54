"""Writes a run to the store as it goes."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from pathlib import Path

from perfnb.records import diagnosis_file, format, run_folder
from perfnb.records.masking.fields import mask_record
from perfnb.records.record import Record


class StoreWriter:
    """A listener that appends new rows and then replaces the header, which counts them.

    A write that fails gives one warning, and is retried at the next update.
    """

    interval = 1.0

    def __init__(self, home: Path) -> None:
        self._home = home
        # By folder and stream: the rows and bytes that are on disk, and their columns.
        self._written: dict[Path, dict[str, tuple[int, int, tuple[str, ...]]]] = {}
        self._warned = False

    def update(self, record: Record) -> None:
        mask_record(record)
        folder = self._home / record.id
        try:
            self._write(record, folder)
        except OSError as error:
            with suppress(OSError):
                _salvage(record, folder)
            problem = f"Cannot store the run in {self._home} ({error.strerror or error})"
            record.notes["store"] = f"{problem}; it is whole in memory."
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{problem}. Training goes on and the Run is whole in memory; "
                    "free some space or set PERFNB_HOME.",
                    stacklevel=1,
                )

    close = update

    def _write(self, record: Record, folder: Path) -> None:
        record.notes.pop("store", None)
        if not folder.is_dir():  # also if it was removed in mid-run
            folder.mkdir(parents=True)
            self._written.pop(folder, None)
            if folder.parent == self._home:
                run_folder.hide_from_git(folder)
        for rank, own in enumerate(record.ranks):
            self._write(own, format.rank_path(folder, rank))
        if folder not in self._written and record.status == "running":
            _write_header(record, folder)  # or for a moment the run would look damaged
        written = self._written.setdefault(folder, {})
        for stream in format.STREAMS:
            table = getattr(record, stream)
            rows, offset, columns = written.get(stream, (0, 0, ()))
            if columns != table.columns:  # a stream has one schema, so a new gauge restarts it
                rows = offset = 0
            elif rows == len(table):
                continue
            batch = format.rows_from(record, stream, rows)
            data = (b"" if offset else bytes(batch.schema.serialize())) + bytes(batch.serialize())
            with format.stream_path(folder, stream).open("r+b" if offset else "wb") as file:
                file.seek(offset)  # over whatever a failed write left
                file.write(data)
            written[stream] = rows + len(batch), offset + len(data), table.columns
        if record.facts:
            (folder / diagnosis_file.NAME).write_bytes(diagnosis_file.encode(record))
        _write_header(record, folder)


def _write_header(record: Record, folder: Path) -> None:
    draft = folder / format.HEADER_DRAFT
    draft.write_bytes(format.encode_header(record))
    os.replace(draft, folder / format.HEADER)


def _salvage(record: Record, folder: Path) -> None:
    """After a failed write, store the true status with no disk space, or remove an empty run."""
    for rank, own in enumerate(record.ranks):
        _salvage(own, format.rank_path(folder, rank))
    if not (folder / format.HEADER).exists():
        run_folder.remove_own_files(folder)
    elif record.status in format.ENDINGS:
        (folder / format.HEADER_DRAFT).unlink(missing_ok=True)
        (folder / format.ENDINGS[record.status]).touch()
