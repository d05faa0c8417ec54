"""A run's report as a page of its own, which needs no network."""

from __future__ import annotations

from html import escape

from perfnb.analysis.compare.bench_times import is_benchmark
from perfnb.analysis.compare.tune_result import Tuning
from perfnb.records.record import Record
from perfnb.views.bench import results, tune_summary
from perfnb.views.report import html

_OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="perfnb">'
)


def render(record: Record, tuning: Tuning | None = None) -> str:
    if tuning is not None:
        body = tune_summary.bundle(tuning)["text/html"]
    else:
        body = results.html(record) if is_benchmark(record) else html.render(record)
    return (
        f'{_OPENING}<meta name="viewport" content="width=device-width">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
        f"<title>{escape(record.name)} · perfnb</title>"
        f'<body style="max-width:1110px;margin:24px auto">{body}</body></html>'
    )
