"""Finds the Python object that a word names: in a notebook, or for the shell in a file."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from perfnb.commands.words import Word
from perfnb.errors import PerfnbError, nearest

_REFERENCE = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]+):(?P<attribute>[^\W\d][\w.]*)")


def resolve(
    word: str, namespace: dict[str, Any] | None, built_in: Sequence[str] = (), path: bool = False
) -> Any:
    """Resolve a variable, a built-in name, a path, `file.py:attr` or `package.module:attr`."""
    if isinstance(word, Word):
        return word.value
    if namespace is not None and word in namespace:
        return namespace[word]
    if word in built_in:
        return word
    if path and os.path.exists(os.path.expanduser(word)):
        return os.path.expanduser(word)
    if reference := _REFERENCE.fullmatch(word):
        return _attribute(_module(reference["module"]), reference["attribute"], word)
    first, _, rest = word.partition(".")
    is_dotted = all(part.isidentifier() for part in word.split("."))
    if namespace is not None and first in namespace and is_dotted and not word.endswith(".npz"):
        return _attribute(namespace[first], rest, word)
    kinds = ["a variable" if namespace is not None else "a file.py:name reference"]
    kinds += [f"built in ({', '.join(built_in)})"] if built_in else []
    kinds += ["an existing path"] if path else []
    known = [*(name for name in namespace or () if name[:1] != "_"), *built_in]
    raise PerfnbError(
        f"'{word}' is not {', nor '.join(kinds)}; check its spelling.{nearest(word, known)}"
    )


def _attribute(owner: Any, dotted: str, word: str) -> Any:
    for name in dotted.split("."):
        if not hasattr(owner, name):
            raise PerfnbError(
                f"There is no {name!r} for {word}; check its spelling.{nearest(name, dir(owner))}"
            )
        owner = getattr(owner, name)
    return owner


def _module(name: str) -> ModuleType:
    """Import a module only once, so that `job.py:net` and `job.py:optimizer` belong together."""
    if not name.endswith(".py"):
        _make_importable(Path.cwd())
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the user's module imports something that is missing
            raise PerfnbError(f"There is no module {name!r}; install it, or give a file.") from None
    file = Path(name).expanduser().resolve()
    if not file.is_file():
        raise PerfnbError(f"There is no file {name}; check the path.")
    _make_importable(file.parent)  # so that it and its workers can import its neighbours
    key = file.stem
    while key in sys.modules:
        if Path(getattr(sys.modules[key], "__file__", None) or "").resolve() == file:
            return sys.modules[key]
        key += "_"
    spec = importlib.util.spec_from_file_location(key, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[key] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[key]
        raise
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
