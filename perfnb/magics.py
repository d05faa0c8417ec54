"""The `%perfnb` magic."""

from __future__ import annotations

from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class, needs_local_scope, no_var_expand

from perfnb.commands import parsing, words


@magics_class
class PerfnbMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_magic
    def perfnb(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Train under a live dashboard, and look at stored runs. `%perfnb` lists the commands."""
        assert self.shell is not None
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        return parsing.execute(words.split(line, namespace), "%perfnb", namespace)


def register(shell: Any) -> None:
    shell.register_magics(PerfnbMagics)
