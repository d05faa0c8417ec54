"""Connects a recorder to the store and the views, in one process or as one rank of several."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from perfnb.api import screen
from perfnb.recording.recorder import Listener, Recorder
from perfnb.records import store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter

if TYPE_CHECKING:
    from perfnb.distributed.torchrun import Launch


def under_torchrun(kind: str) -> Launch | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    from perfnb.distributed.torchrun import Launch

    return Launch(kind)


def listeners(display: bool, tensorboard: Any, is_guest: bool = False) -> list[Listener]:
    found: list[Listener] = [StoreWriter(store.home())]
    if tensorboard is not None:
        from perfnb.records.exports.tensorboard import TensorBoardWriter

        found.append(TensorBoardWriter(tensorboard))
    return [*found, screen.live_view(is_guest)] if display else found


@contextmanager
def recording(
    recorder: Recorder,
    launch: Launch | None,
    display: bool,
    tensorboard: Any,
    is_guest: bool = False,
) -> Iterator[Record]:
    """Run the recorder, and yield its record or, on rank 0, the merged record of all ranks."""
    make = partial(listeners, display, tensorboard, is_guest)
    with screen.quiet_interrupt(recorder.record):
        if launch is not None:
            with launch.recording(recorder, make) as record:
                yield record
            return
        for listener in make():
            recorder.listen(listener)
        with recorder.running():
            yield recorder.record
