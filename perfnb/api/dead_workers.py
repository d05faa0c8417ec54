"""Mends the DataLoaders whose persistent workers an interrupt has killed."""

from __future__ import annotations

import gc
import sys


def forget_persistent_workers() -> None:
    """Have every DataLoader start new workers on its next pass.

    Stop and Ctrl-C signal the whole process group, so they also kill the workers of loaders that
    the run never read. torch would keep the dead ones, and fail or hang on every later pass.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None:
        return
    for found in gc.get_objects():
        # isinstance would ask each object for its __class__, which wakes up lazy proxies.
        if (
            issubclass(type(found), data.DataLoader)
            and getattr(found, "_iterator", None) is not None
        ):
            found._iterator = None
