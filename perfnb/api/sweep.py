"""`perfnb.train` with a sweep."""

from __future__ import annotations

import shlex

from perfnb.analysis.compare.comparison import Comparison
from perfnb.api.compare import compare
from perfnb.api.progress import progress
from perfnb.errors import explain
from perfnb.fusion.choosing import waiting_for_kernels
from perfnb.options import TrainOptions
from perfnb.records.run import Run
from perfnb.trials.sweep import Sweep, combinations

REPEATS = 5


def run_sweep(options: TrainOptions) -> Comparison:
    name, display = options.name, options.display
    candidates = combinations(options.job(), options.sweep, name)
    with waiting_for_kernels(), progress(name or "sweep", display) as report:
        sweep = Sweep(candidates, options.repeats or REPEATS, report)
        try:
            sweep.run()
        except KeyboardInterrupt as interrupt:
            explain(interrupt, _so_far(sweep))
            raise
    return compare(*(list(map(Run, runs)) for runs in sweep.records.values()), display=display)


def _so_far(sweep: Sweep) -> str:
    done = [n for n, runs in sweep.records.items() if any(r.status == "finished" for r in runs)]
    if not done:
        return "Interrupted before any trial had finished."
    return f"Interrupted; `perfnb compare {shlex.join(done)}` shows the finished trials."
