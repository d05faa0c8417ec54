"""The `%perfnb` magic."""

from __future__ import annotations

from typing import Any

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from perfnb.commands import cells, completion, parsing, words

_MATCHER = "perfnb"


@magics_class
class PerfnbMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def perfnb(
        self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> Any:
        """Train, profile, tune, compare and export runs. `%perfnb` lists the commands."""
        assert self.shell is not None
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        given = words.split(line, namespace)
        if cell is None:
            return parsing.execute(given, "%perfnb", namespace)
        return parsing.execute(given, "%%perfnb", namespace, cells.runner(self.shell, cell))

    @context_matcher(identifier=_MATCHER, priority=1)
    def complete(self, context: CompletionContext) -> SimpleMatcherResult:
        """Where this has nothing to offer, as inside braces, IPython's own matchers take over."""
        assert self.shell is not None
        hidden = self.shell.user_ns_hidden
        own = {n: v for n, v in self.shell.user_ns.items() if n not in hidden or hidden[n] is not v}
        typed, offers = completion.complete(context.text_until_cursor, own)
        return {
            "completions": [SimpleCompletion(word, type=kind) for word, kind in offers],
            "matched_fragment": typed,
            "suppress": True,
            "ordered": True,
        }


def register(shell: Any) -> None:
    magics, matchers = PerfnbMagics(shell), shell.Completer.custom_matchers
    shell.register_magics(magics)
    others = [m for m in matchers if getattr(m, "matcher_identifier", None) != _MATCHER]
    matchers[:] = [*others, magics.complete]  # %reload_ext comes here again
