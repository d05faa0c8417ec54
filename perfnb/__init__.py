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
    from perfnb.analysis.tuning import Tuning
    from perfnb.api.accelerating import accelerate
    from perfnb.api.benchmarking import bench
    from perfnb.api.comparing import compare
    from perfnb.api.exporting import export
    from perfnb.api.profiling import profile
    from perfnb.api.stored import delete, load, runs, show
    from perfnb.api.training import train
    from perfnb.api.tuning import tune
    from perfnb.data.images.loader import images
    from perfnb.data.prefetching import prefetch
    from perfnb.errors import PerfnbError
    from perfnb.memory.cache import ArrayCache
    from perfnb.memory.heap import retain_heap
    from perfnb.profiling.marks import mark_step, section
    from perfnb.profiling.user_metrics import log
    from perfnb.records.run import Run

__version__ = "0.1.0"

__all__ = [
    "ArrayCache",
    "Comparison",
    "PerfnbError",
    "Run",
    "Tuning",
    "accelerate",
    "bench",
    "compare",
    "delete",
    "export",
    "images",
    "kernels",
    "load",
    "log",
    "mark_step",
    "prefetch",
    "profile",
    "retain_heap",
    "runs",
    "section",
    "show",
    "train",
    "tune",
]

_MODULES = {
    "ArrayCache": "memory.cache",
    "Comparison": "analysis.comparison",
    "PerfnbError": "errors",
    "Run": "records.run",
    "Tuning": "analysis.tuning",
    "accelerate": "api.accelerating",
    "bench": "api.benchmarking",
    "compare": "api.comparing",
    "delete": "api.stored",
    "export": "api.exporting",
    "images": "data.images.loader",
    "load": "api.stored",
    "log": "profiling.user_metrics",
    "mark_step": "profiling.marks",
    "prefetch": "data.prefetching",
    "profile": "api.profiling",
    "retain_heap": "memory.heap",
    "runs": "api.stored",
    "section": "profiling.marks",
    "show": "api.stored",
    "train": "api.training",
    "tune": "api.tuning",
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
