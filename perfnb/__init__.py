"""Profile and speed up PyTorch training from inside Jupyter.

The names in `__all__` and in `perfnb.kernels.__all__` are public; the rest is internal. Each is
imported on first use, so that listing runs does not pay for torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfnb import kernels
    from perfnb.analysis.compare.comparison import Comparison
    from perfnb.analysis.compare.tune_result import Tuning
    from perfnb.api.accelerate import accelerate
    from perfnb.api.autotune import autotune
    from perfnb.api.bench import bench
    from perfnb.api.compare import compare
    from perfnb.api.doctor import doctor
    from perfnb.api.export import export
    from perfnb.api.faster import faster
    from perfnb.api.profile import profile
    from perfnb.api.stored import delete, load, runs, show
    from perfnb.api.train import train
    from perfnb.api.tune import tune
    from perfnb.data.images.loader import images
    from perfnb.data.prefetch import prefetch
    from perfnb.errors import PerfnbError
    from perfnb.memory.cache import ArrayCache
    from perfnb.memory.heap import retain_heap
    from perfnb.recording.user_calls import log, mark_step, section
    from perfnb.records.run import Run

__version__ = "0.1.0"

__all__ = [
    "ArrayCache",
    "Comparison",
    "PerfnbError",
    "Run",
    "Tuning",
    "accelerate",
    "autotune",
    "bench",
    "compare",
    "delete",
    "doctor",
    "export",
    "faster",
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
    "Comparison": "analysis.compare.comparison",
    "PerfnbError": "errors",
    "Run": "records.run",
    "Tuning": "analysis.compare.tune_result",
    "accelerate": "api.accelerate",
    "autotune": "api.autotune",
    "bench": "api.bench",
    "compare": "api.compare",
    "delete": "api.stored",
    "doctor": "api.doctor",
    "export": "api.export",
    "faster": "api.faster",
    "images": "data.images.loader",
    "load": "api.stored",
    "log": "recording.user_calls",
    "mark_step": "recording.user_calls",
    "prefetch": "data.prefetch",
    "profile": "api.profile",
    "retain_heap": "memory.heap",
    "runs": "api.stored",
    "section": "recording.user_calls",
    "show": "api.stored",
    "train": "api.train",
    "tune": "api.tune",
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
