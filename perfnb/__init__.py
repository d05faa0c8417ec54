"""Profile and speed up PyTorch training from inside Jupyter.

The names in `__all__` and in `perfnb.kernels.__all__` are public; the rest is internal. Each is
imported on first use, so that listing runs does not pay for torch.
"""

from __future__ import annotations

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfnb import kernels as kernels
    from perfnb.analysis.compare.comparison import Comparison as Comparison
    from perfnb.analysis.compare.tune_result import Tuning as Tuning
    from perfnb.api.accelerate import accelerate as accelerate
    from perfnb.api.autotune import autotune as autotune
    from perfnb.api.bench import bench as bench
    from perfnb.api.compare import compare as compare
    from perfnb.api.doctor import doctor as doctor
    from perfnb.api.export import export as export
    from perfnb.api.faster import faster as faster
    from perfnb.api.import_trace import import_trace as import_trace
    from perfnb.api.profile import profile as profile
    from perfnb.api.stored import delete as delete
    from perfnb.api.stored import load as load
    from perfnb.api.stored import runs as runs
    from perfnb.api.stored import show as show
    from perfnb.api.train import train as train
    from perfnb.api.tune import tune as tune
    from perfnb.data.images.loader import images as images
    from perfnb.data.prefetch import prefetch as prefetch
    from perfnb.errors import PerfnbError as PerfnbError
    from perfnb.memory.cache import ArrayCache as ArrayCache
    from perfnb.memory.heap import retain_heap as retain_heap
    from perfnb.recording.user_calls import log as log
    from perfnb.recording.user_calls import mark_step as mark_step
    from perfnb.recording.user_calls import section as section
    from perfnb.records.run import Run as Run

__version__ = "0.1.0"

# The imports above are the only list of public names. Editors follow them, and we read them here.
_MODULES = {
    alias.asname: node.module or ""
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
if not TYPE_CHECKING:  # type checkers would take a computed __all__ for an empty one
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("perfnb.kernels")
    if name not in _MODULES:
        raise AttributeError(f"module 'perfnb' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext perfnb`."""
    import_module("perfnb.magics").register(shell)
