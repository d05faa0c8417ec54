"""Reads one epoch's encoded images, and shuffles streams through temporary files."""

from __future__ import annotations

import tempfile
from collections.abc import Generator
from contextlib import closing
from typing import IO

import numpy as np

from perfnb.data.images.catalog import Catalog, Files, Numbers, Order, Streams
from perfnb.data.images.decoder import Item
from perfnb.errors import PerfnbError


class Reader:
    """Call `size` and then `item` for each position. Unless `parallel`, keep to their order."""

    def __init__(self, catalog: Catalog, order: Order, positions: Numbers) -> None:
        self.positions = positions
        self._labels, self._rows = catalog.labels, order.rows
        store = catalog.store
        self._files = _Spool(store, order, positions) if isinstance(store, Streams) else store
        self.parallel = not isinstance(self._files, _Spool)

    def size(self, position: int) -> int:
        try:
            return self._files.size(self._rows.item(position))
        except OSError:  # `item` will report the error
            return 0

    def item(self, position: int) -> Item:
        row = self._rows.item(position)
        return read_item(self._files, row, self._labels.item(row), position)

    def interrupt(self) -> None:
        """Make a slow `size` call on another thread raise `Interrupted` soon."""
        if isinstance(self._files, _Spool):
            self._files.interrupted = True

    def close(self) -> None:
        if isinstance(self._files, _Spool):
            self._files.close()


def read_item(files: Files | _Spool, row: int, label: int, position: int) -> Item:
    name = files.name(row)
    try:
        return Item(files.read(row), label, position, name)
    except OSError as error:
        return Item(b"", label, position, name, error.strerror or str(error))


class Interrupted(Exception):
    """Ends a loading thread, because its epoch was stopped."""


class _Spool:
    """Shuffles streams on disk. While one window is read, the next is written at the same pace."""

    def __init__(self, store: Streams, order: Order, positions: Numbers) -> None:
        self.interrupted = False
        self._direct = order.window == 1
        at = np.flatnonzero(np.isin(order.stored, order.rows[positions]))
        self._arriving = _streamed(store, order.stored[at], at // order.window, self)
        self._left = np.bincount(at // order.window)
        self._files: dict[int, IO[bytes]] = {}
        self._ends = np.zeros_like(self._left)
        self._spare: list[IO[bytes]] = []
        """Writing over a used file is cheaper than having the system find pages for a new one."""
        self._places: dict[int, tuple[int, int, int, str]] = {}
        """Window, offset, size and name, by row."""
        self._held = b""

    def size(self, row: int) -> int:
        try:
            while row not in self._places:
                if not self._advance():
                    raise PerfnbError("A shard has changed since it was opened; load it again.")
            if not self._direct:
                self._advance()
        except OSError as error:
            raise PerfnbError(
                f"Cannot shuffle shards through {tempfile.gettempdir()} ({error.strerror}); free "
                "2 GB there, or set TMPDIR."
            ) from None
        return self._places[row][2]

    def _advance(self) -> bool:
        for row, window, name, data in self._arriving:
            offset = 0
            if self._direct:
                self._held = data
            else:
                if window not in self._files:
                    spare = self._spare.pop() if self._spare else None
                    self._files[window] = spare or tempfile.TemporaryFile()  # noqa: SIM115
                file = self._files[window]
                offset = file.seek(self._ends.item(window))
                self._ends[window] += len(data)
                file.write(data)
                file.flush()
            self._places[row] = window, offset, len(data), name
            return True
        return False

    def name(self, row: int) -> str:
        return self._places[row][3]

    def read(self, row: int) -> bytes:
        window, offset, size, _ = self._places.pop(row)
        if self._direct:
            return self._held
        file = self._files[window]
        file.seek(offset)
        data = file.read(size)
        self._left[window] -= 1
        if not self._left[window]:
            self._spare.append(self._files.pop(window))
        return data

    def close(self) -> None:
        self._arriving.close()
        for file in (*self._files.values(), *self._spare):
            file.raw.close()  # type: ignore[attr-defined]  # with no flush
        self._files, self._spare = {}, []


def _streamed(
    store: Streams, rows: Numbers, windows: Numbers, spool: _Spool
) -> Generator[tuple[int, int, str, bytes], None, None]:
    """Yield (row, window, name, bytes) for `rows`, which must ascend within each piece."""
    pieces = store.starts.searchsorted(rows, "right") - 1
    at = 0
    while at < len(rows):
        piece = pieces.item(at)
        with closing(store.stream(piece)) as stream:
            for row, (name, data) in enumerate(stream, store.starts.item(piece)):
                if spool.interrupted:
                    raise Interrupted
                if row == rows.item(at):
                    yield row, windows.item(at), name, data
                    at += 1
                    if at == len(rows) or pieces.item(at) != piece:
                        break
            else:
                return
