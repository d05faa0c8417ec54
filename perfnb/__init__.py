"""Profile and speed up PyTorch training from inside Jupyter.

The names in `__all__` and in `perfnb.kernels.__all__` are public; the rest is internal. Each is
imported on first use, so that listing runs does not pay for torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfnb import kernels
    from perfnb.analysis.comparison import Comparison
    from perfnb.api.accelerating import accelerate
    from perfnb.api.benchmarking import bench
    from perfnb.api.stored import delete, load, runs, show
    from perfnb.api.training import train
    from perfnb.data.prefetching import prefetch
    from perfnb.errors import PerfnbError
    from perfnb.memory.cache import ArrayCache
    from perfnb.memory.heap import retain_heap
    from perfnb.profiling.user_metrics import log
    from perfnb.records.run import Run

__version__ = "0.1.0"

__all__ = [
    "ArrayCache",
    "Comparison",
    "PerfnbError",
    "Run",
    "accelerate",
    "bench",
    "delete",
    "kernels",
    "load",
    "log",
    "prefetch",
    "retain_heap",
    "runs",
    "show",
    "train",
]

_MODULES = {
    "ArrayCache": "memory.cache",
    "Comparison": "analysis.comparison",
    "PerfnbError": "errors",
    "Run": "records.run",
    "accelerate": "api.accelerating",
    "bench": "api.benchmarking",
    "delete": "api.stored",
    "load": "api.stored",
    "log": "profiling.user_metrics",
    "prefetch": "data.prefetching",
    "retain_heap": "memory.heap",
    "runs": "api.stored",
    "show": "api.stored",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("perfnb.kernels")
    if name not in _MODULES:
        raise AttributeError(f"module 'perfnb' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"perfnb.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext perfnb`."""
    import_module("perfnb.magics").register(shell)
