"""A run as a TensorBoard log, written as it trains or afterwards."""

from __future__ import annotations

import io
import os
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from perfnb.errors import PerfnbError, as_typed_here
from perfnb.records import user_files
from perfnb.records.exports.scalars import Scalars
from perfnb.records.record import Record


def _library() -> tuple[Any, Any]:
    """Import TensorBoard's classes. torch's SummaryWriter needs torch, and hides write errors."""
    try:
        events = import_module("tensorboard.compat.proto.event_pb2")
        records = import_module("tensorboard.summary.writer.record_writer")
    except ImportError as error:
        raise PerfnbError(
            f"TensorBoard cannot be imported ({error}); run `pip install tensorboard`."
        ) from None
    return events.Event, records.RecordWriter


class _Log:
    """A run's one event file. Its name never changes, so a second export replaces the first."""

    def __init__(self, directory: Path, record: Record) -> None:
        self._event, self._writer = _library()
        started, opening = record.started.timestamp(), io.BytesIO()
        self.path = directory / record.file_stem / f"events.out.tfevents.{started:.0f}.perfnb"
        first = self._event(wall_time=started, file_version="brain.Event:2")
        self._writer(opening).write(first.SerializeToString())
        self._opening = opening.getvalue()
        """The first event, which identifies the run by the microsecond at which it began."""
        self._scalars = Scalars(record)
        self._size = 0

    def is_intact(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self._size

    def write(self, ended: bool) -> None:
        if self._size:
            with self.path.open("ab") as file:
                self._append(file, ended)
        else:
            user_files.write({self.path: partial(self._append, ended=ended)}, self._opening)
        self._size = self.path.stat().st_size

    def _append(self, file: IO[bytes], ended: bool) -> None:
        if not self._size:
            file.write(self._opening)
        writer = self._writer(file)
        for step, values in self._scalars.new(ended):
            event = self._event(wall_time=self._scalars.time_of(step), step=step)
            for tag, value in values.items():
                event.summary.value.add(tag=tag.encode(errors="replace"), simple_value=value)
            writer.write(event.SerializeToString())


def write(record: Record, directory: Path) -> Path:
    """Write the run's log, and return its folder inside `directory`."""
    log = _Log(directory, record)
    if not record.steps and not record.metrics:
        raise PerfnbError(
            f"Run {record.id} has no steps or metrics for TensorBoard; export it as html or csv."
        )
    log.write(ended=True)
    return log.path.parent


class TensorBoardWriter:
    """A listener. If a write fails it warns, and rewrites the whole log when the run ends."""

    interval = 2.0

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = user_files.as_path("tensorboard", directory).absolute()
        user_files.check_folder(self._directory)
        _library()
        self._log: _Log | None = None
        self._failed = False

    def update(self, record: Record) -> None:
        if not self._failed and record.steps:
            self._write(record, ended=False)

    def close(self, record: Record) -> None:
        if record.steps or record.metrics:
            self._write(record, ended=True)

    def _write(self, record: Record, ended: bool) -> None:
        try:
            if self._log is None or self._failed or not self._log.is_intact():
                self._log = _Log(self._directory, record)
            self._log.write(ended)
        except (OSError, PerfnbError) as error:
            if not self._failed:
                self._failed = True
                message = (
                    f"Cannot write the TensorBoard log in {self._directory} "
                    f"({getattr(error, 'strerror', None) or error}). Training goes on; afterwards, "
                    f"`perfnb export {record.id} --to tensorboard logs` writes all of it."
                )
                warnings.warn(as_typed_here(message), stacklevel=1)
