"""Walks an autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def nodes(roots: Iterable[Any], seen: set[Any] | None = None) -> Iterator[Any]:
    """Yield the non-leaf nodes reachable from `roots` that are not in `seen`, and add them."""
    seen = set() if seen is None else seen
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and type(node).__name__ != "AccumulateGrad":
            seen.add(node)
            yield node
            waiting += [behind for behind, _ in node.next_functions]
