"""Shows the progress of trials."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from perfnb.api import screen
from perfnb.trials.interleaving import Report


@contextmanager
def progress(title: str, display: bool) -> Iterator[Report]:
    """Yield a function that updates a progress bar. The bar is erased when the block ends."""
    if not display:
        yield lambda done, activity: None
        return
    from perfnb.views.live.trial_bar import NotebookBar, TerminalBar

    with closing((TerminalBar if screen.notebook() is None else NotebookBar)(title)) as bar:
        yield bar.show
