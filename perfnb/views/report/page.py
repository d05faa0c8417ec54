"""A run's report as a page of its own, which needs no network."""

from __future__ import annotations

from perfnb.analysis.compare.bench_times import is_benchmark
from perfnb.analysis.compare.tune_result import Tuning
from perfnb.records.record import Record
from perfnb.views import markup
from perfnb.views.bench import results, tune_summary
from perfnb.views.report import html


def render(record: Record, tuning: Tuning | None = None) -> str:
    if tuning is not None:
        body = tune_summary.html(tuning)
    else:
        body = results.html(record) if is_benchmark(record) else html.render(record)
    return f"{markup.page_head(f'{record.name} · perfnb', is_export=True)}{body}</body></html>"
