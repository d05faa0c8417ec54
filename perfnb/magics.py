"""The `%perfnb` magic."""

from __future__ import annotations

from typing import Any

from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from perfnb.commands import cells, parsing, words


@magics_class
class PerfnbMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def perfnb(
        self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> Any:
        """Train, profile, tune and compare runs. `%perfnb` lists the commands."""
        assert self.shell is not None
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        given = words.split(line, namespace)
        if cell is None:
            return parsing.execute(given, "%perfnb", namespace)
        return parsing.execute(given, "%%perfnb", namespace, cells.runner(self.shell, cell))


def register(shell: Any) -> None:
    shell.register_magics(PerfnbMagics)
