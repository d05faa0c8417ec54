"""Joins the Ray cluster that the user names. It never starts one."""

from __future__ import annotations

import logging
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from perfnb.errors import PerfnbError

_START = "start one with `ray start --head`, or name another"
_BAD_ADDRESS = "ray is {!r}; give a cluster's HOST:PORT, or 'auto'."
_CONNECT_SECONDS = 3


def check_address(address: Any) -> None:
    if not isinstance(address, str) or not address:
        raise PerfnbError(_BAD_ADDRESS.format(address))
    if find_spec("ray") is None:
        raise PerfnbError("Ray is not installed; install perfnb with its `ray` extra.")
    named = os.environ.get("RAY_ADDRESS", address) if address == "auto" else address
    if named == "local":
        raise PerfnbError(f"perfnb starts no cluster, as 'local' would; {_START}.")
    if "://" in named:
        raise PerfnbError(
            f"{named} is not a HOST:PORT; Ray Client cannot feed Ray Data, so run this on a "
            "machine of the cluster, with ray='auto'."
        )


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Connect to Ray for this block. An existing connection is reused and left open."""
    check_address(address)
    import ray

    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in ("auto", current) and _resolved(address) != current:
            raise PerfnbError(
                f"This process is connected to Ray at {current}, not {address}; use ray='auto', "
                "or call ray.shutdown() first."
            )
        yield
        return
    found = _resolved(address)
    _check_reachable(found)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Ray's usage tips
            ray.init(found, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:  # such as another version of Ray or Python
        raise PerfnbError(f"Cannot join the Ray cluster at {found}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _resolved(address: str) -> str:
    from ray._private.services import canonicalize_bootstrap_address

    try:
        found = canonicalize_bootstrap_address(address)
    except ConnectionError:
        found = None
    except (ValueError, OSError):
        raise PerfnbError(_BAD_ADDRESS.format(address)) from None
    if found is None:
        raise PerfnbError(f"No Ray cluster is running on this machine; {_START}.")
    return found


def _check_reachable(address: str) -> None:
    """Fail quickly on a dead address, which Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        raise PerfnbError(f"No Ray cluster answers at {address}; {_START}.") from None


def on_node(node: str) -> dict[str, Any]:
    """Options for a task or an actor that must run on this node."""
    return {"label_selector": {"ray.io/node-id": node}}


def actor_on(node: str, kind: type, *arguments: Any) -> Any:
    """Start an actor on `node` that reserves no CPU."""
    import ray

    actor: Any = ray.remote(kind)
    return actor.options(num_cpus=0, **on_node(node)).remote(*arguments)
