"""The `%perfnb` magic."""

from __future__ import annotations

from typing import Any

from IPython.core import completer
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

import perfnb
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


def _offers(shell: Any, line: str) -> tuple[str, list[completion.Offer]]:
    hidden = shell.user_ns_hidden
    own = {n: v for n, v in shell.user_ns.items() if n not in hidden or hidden[n] is not v}
    return completion.complete(line, own)


def _add_matcher(shell: Any) -> None:
    @completer.context_matcher(identifier=_MATCHER, priority=1)
    def complete(context: completer.CompletionContext) -> completer.SimpleMatcherResult:
        """Where this has nothing to offer, as inside braces, IPython's own matchers take over."""
        typed, offers = _offers(shell, context.text_until_cursor)
        return {
            "completions": [completer.SimpleCompletion(word, type=kind) for word, kind in offers],
            "matched_fragment": typed,
            "suppress": True,
            "ordered": True,
        }

    matchers = shell.Completer.custom_matchers
    others = [m for m in matchers if getattr(m, "matcher_identifier", None) != _MATCHER]
    matchers[:] = [*others, complete]  # %reload_ext comes here again


def _add_completion_hook(shell: Any) -> None:
    """IPython before 8.6, as on Colab, replaces its own idea of the last word, and not ours."""

    def complete(shell: Any, event: Any) -> list[str]:
        line = event.text_until_cursor
        typed, offers = _offers(shell, line)
        before, start = line.removesuffix(typed), len(line) - len(event.symbol)
        return [(before + word)[start:] for word, _ in offers if word.startswith(typed)]

    shell.set_hook("complete_command", complete, re_key=r".*%perfnb\s")


def register(shell: Any) -> None:
    shell.register_magics(PerfnbMagics(shell))
    if "perfnb" not in shell.user_ns:  # so that any `perfnb.name(...)` in a message can be pasted
        shell.push({"perfnb": perfnb}, interactive=False)
    (_add_matcher if hasattr(completer, "context_matcher") else _add_completion_hook)(shell)
