"""Keeps outputs in their cell while the user's loop calls `clear_output`.

With `wait=True` the front end clears at the next output, whoever sends it. Showing ours again at
once would wipe the user's too early, so ours are sent just before the user's next. Prints and
displays meet only in the kernel's session, so that is where this listens.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_OUTPUTS = ("stream", "display_data", "execute_result", "error")


class _Sender:
    def __init__(self, send: Any, prefix: str) -> None:
        self._send, self._prefix, self._pid = send, prefix, os.getpid()
        self._kept: list[tuple[Any, Any, Any]] = []
        self._is_due = False
        self._capturing: set[str] = set()

    def __call__(
        self, stream: Any, msg_or_type: Any, content: Any = None, *rest: Any, **more: Any
    ) -> Any:
        send = partial(self._send, stream, msg_or_type, content, *rest, **more)
        if os.getpid() != self._pid:  # a worker that prints has a stale copy of this object
            return send()
        is_whole = not isinstance(msg_or_type, str)
        kind = msg_or_type["header"]["msg_type"] if is_whole else msg_or_type
        body = (msg_or_type["content"] if is_whole else content) or {}
        if kind in _OUTPUTS and self._is_due and not self._capturing:
            self._show_again()
        sent = send()
        if kind == "comm_msg":
            self._follow_capture(body)
        elif kind == "clear_output" and not self._capturing:
            self._is_due = True
            if not body["wait"]:
                self._show_again()
        elif kind == "display_data" and self._is_ours(body):
            self._kept.append((stream, body, sent["parent_header"]))
        return sent

    def _is_ours(self, body: dict[str, Any]) -> bool:
        return str((body.get("transient") or {}).get("display_id")).startswith(self._prefix)

    def _follow_capture(self, body: dict[str, Any]) -> None:
        """Inside `with Output():`, clearing and printing go to that widget, and leave ours."""
        data = body.get("data")
        state = data.get("state") if isinstance(data, dict) else None
        if isinstance(state, dict) and "msg_id" in state:
            (self._capturing.add if state["msg_id"] else self._capturing.discard)(body["comm_id"])

    def _show_again(self) -> None:
        self._is_due = False
        for stream, body, parent in self._kept:
            self._send(stream, "display_data", body, parent=parent)


@contextmanager
def pinned(session: Any, prefix: str) -> Iterator[None]:
    """Keep the outputs that the block displays with an id that starts with `prefix`."""
    outer = vars(session).get("send")
    session.send = _Sender(session.send, prefix)
    try:
        yield
    finally:
        if outer is None:
            del session.send
        else:
            session.send = outer
