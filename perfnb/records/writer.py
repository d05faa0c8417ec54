"""Writes a run to the store as it goes."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from perfnb.records import diagnosis_file, format
from perfnb.records.record import Record


class StoreWriter:
    """A listener that appends new rows and then replaces the header, which counts them.

    A write that fails costs one warning, and is made again at the next update.
    """

    interval = 1.0

    def __init__(self, home: Path) -> None:
        self._home = home
        self._written: dict[Path, dict[str, tuple[int, int]]] = {}  # rows and bytes, by stream
        self._warned = False

    def update(self, record: Record) -> None:
        try:
            self._write(record, self._home / record.id)
        except OSError as error:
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
        for rank, own in enumerate(record.ranks):
            self._write(own, format.rank_path(folder, rank))
        written = self._written.setdefault(folder, dict.fromkeys(format.SCHEMAS, (0, 0)))
        for stream, (rows, offset) in written.items():
            total = len(getattr(record, stream))
            if offset and total == rows:
                continue
            data = b"" if offset else bytes(format.SCHEMAS[stream].serialize())
            data += format.encode_rows(record, stream, rows)
            with format.stream_path(folder, stream).open("r+b" if offset else "wb") as file:
                file.seek(offset)  # over whatever a failed write left
                file.write(data)
            written[stream] = total, offset + len(data)
        if record.facts:
            (folder / diagnosis_file.NAME).write_bytes(diagnosis_file.encode(record))
        draft = folder / f"{format.HEADER}.new"
        draft.write_bytes(format.encode_header(record))
        os.replace(draft, folder / format.HEADER)
