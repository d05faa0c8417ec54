"""Batches are trees: tensors and other values inside tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def _fields(value: Any) -> list[str]:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [field.name for field in dataclasses.fields(value)] if is_instance else []


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list | Mapping):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(child)
    elif names := _fields(tree):
        yield from leaves([getattr(tree, name) for name in names])
    else:
        yield tree


def map_tensors(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copy the tree with `change` applied to each tensor, keeping container types and order."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, PackedSequence):  # its batch_sizes must stay on the CPU
        data, *order = map_tensors([tree.data, *tree[2:]], change)
        return PackedSequence(data, tree.batch_sizes, *order)
    if isinstance(tree, tuple | list):
        children = [map_tensors(child, change) for child in tree]
        return tree._make(children) if hasattr(tree, "_make") else type(tree)(children)
    if isinstance(tree, Mapping):
        items = {key: map_tensors(child, change) for key, child in tree.items()}
        if not isinstance(tree, MutableMapping):
            return type(tree)(items)  # type: ignore[call-arg]
        changed = copy.copy(tree)
        for key, child in items.items():
            changed[key] = child
        return changed
    if names := _fields(tree):
        changed = copy.copy(tree)
        for name in names:
            object.__setattr__(changed, name, map_tensors(getattr(tree, name), change))
        return changed
    return tree


def size_in_bytes(tree: Any) -> int:
    return sum(
        leaf.numel() * leaf.element_size()
        if isinstance(leaf, Tensor)
        else getattr(leaf, "nbytes", None) or sys.getsizeof(leaf)
        for leaf in leaves(tree)
    )


def main_input(batch: Any) -> Any:
    """Return the largest array in the batch, or in the inputs of an (inputs, targets) pair."""
    inputs = batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else batch
    arrays = (
        leaf
        for leaf in leaves(inputs)
        if isinstance(leaf, Tensor | np.ndarray) and not getattr(leaf, "is_nested", False)
    )
    return max(arrays, key=lambda array: math.prod(array.shape), default=None)


def sample_count(batch: Any) -> int:
    """The length of the batch's first array or, if it has none, of its first list of values."""
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
            return leaf.shape[0]
    while isinstance(batch, tuple | list | Mapping) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(batch, list) and not isinstance(first, tuple | list):
            return len(batch)
        batch = first
    return 1
