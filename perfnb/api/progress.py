"""Shows the progress of trials."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from perfnb.api import screen
from perfnb.trials.interleaving import Report


@contextmanager
def progress(title: str, display: bool) -> Iterator[Report]:
    """The bar is gone when the block ends, and the result takes its place."""
    if not display:
        yield lambda done, activity: None
        return
    from perfnb.views.live.trial_bar import NotebookBar, TerminalBar

    with closing((TerminalBar if screen.notebook() is None else NotebookBar)(title)) as bar:
        yield bar.show
